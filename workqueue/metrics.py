"""The workqueue_* metrics, under the names that controller dashboards expect."""

from prometheus_client import Counter, Gauge, Histogram

_LABELS = ("name", "controller")
_BUCKETS = [10.0**exponent for exponent in range(-8, 4)]

DEPTH = Gauge("workqueue_depth", "Keys waiting", _LABELS)
UNFINISHED = Gauge("workqueue_unfinished_work_seconds", "Summed age of running keys", _LABELS)
LONGEST = Gauge("workqueue_longest_running_processor_seconds", "Age of the oldest run", _LABELS)
ADDS = Counter("workqueue_adds", "Keys added that were not waiting", _LABELS)
RETRIES = Counter("workqueue_retries", "Delayed adds", _LABELS)
WAITED = Histogram("workqueue_queue_duration_seconds", "Time waited", _LABELS, buckets=_BUCKETS)
WORKED = Histogram("workqueue_work_duration_seconds", "Time worked", _LABELS, buckets=_BUCKETS)
