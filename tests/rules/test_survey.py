from msgspec.structs import replace

from controllers.helpers.cluster import Cluster
from controllers.helpers.survey import Survey
from informers.cache import Cache
from informers.client import Client
from kmm.api.core import NodeSpec, Taint
from kmm.rules.verdict import State
from tests.harness import build
from tests.rules.test_node import KEY, intent_of, node


def observe(store, obj):
    version = store.version + 1
    meta = replace(obj.metadata, resource_version=str(version), generation=version)
    store.observe(replace(obj, metadata=meta))


def test_a_state_that_a_sweep_finds_first_is_still_news_to_the_node_reconciler():
    cluster = Cluster(Cache(Client(transport=None)))
    survey, module = Survey(cluster), intent_of("gpu", dra=build.dra()).module
    observe(cluster.modules, module)
    site = cluster.site(node())
    survey.report(site, KEY, site.verdict(KEY), None)

    observe(cluster.nodes, replace(node(), spec=NodeSpec((Taint("repair", "NoSchedule"),))))
    observe(cluster.modules, module)
    with survey.tally(cluster.intent(KEY)) as tally:
        assert [state for state, _ in tally.reasons] == [State.TAINTED]
    assert survey.acted_on(KEY, "n") is State.STARTING_PLUGIN
