from msgspec.structs import replace

from controllers.state.caches import Caches
from controllers.state.results import NodeResults
from informers.cache import Cache
from informers.client import Client
from informers.resource import Meta
from kmm import labels
from kmm.api.core import NodeSpec, Taint
from kmm.api.revision import Revision
from kmm.rules.rollout.summary import NodeResult, result_of
from kmm.rules.states import Reason, State
from tests.harness import build
from tests.rules.values import KEY, module_of, node


def observe(store, obj):
    version = store.version + 1
    meta = replace(obj.metadata, resource_version=str(version), generation=version)
    store.observe(replace(obj, metadata=meta))


def caches_with_module():
    caches, module = Caches(Cache(Client(transport=None))), module_of(dra=build.dra())
    observe(caches.modules, module.module)
    observe(
        caches.revisions,
        Revision(Meta("r", "ns", labels={labels.MODULE_NAME: "gpu"}), 1, module.snapshot),
    )
    return caches, module


def test_a_state_that_a_sweep_finds_first_is_still_news_to_the_node_reconciler():
    caches, module = caches_with_module()
    results = NodeResults(caches)
    result = result_of(caches.snapshot(node()), KEY)
    results.file(caches.resolve(KEY), "n", result._replace(reconciled_state=result.reason.state))

    observe(caches.nodes, replace(node(), spec=NodeSpec((Taint("repair", "NoSchedule"),))))
    observe(caches.modules, module.module)
    with results.summary(caches.resolve(KEY)) as summary:
        assert [state for state, _ in summary.reasons] == [State.TAINTED]
    assert results.result(KEY, "n").reconciled_state is State.STARTING_PLUGIN


def test_a_sweep_that_an_edit_overtakes_keeps_the_newer_results():
    caches, module = caches_with_module()
    results, before_the_edit = NodeResults(caches), caches.resolve(KEY)
    observe(caches.nodes, node())
    observe(caches.modules, module.module)
    newer = NodeResult(caches.resolve(KEY).node_key, Reason(State.READY))
    assert results.file(caches.resolve(KEY), "n", newer)
    with results.summary(before_the_edit) as summary:
        assert summary.results == {"n": newer}
