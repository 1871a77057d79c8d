import pytest

pytest.register_assert_rewrite("tests.operator.predecessor")
