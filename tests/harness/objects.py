"""The admin's access to any kind, by its name, as plain dicts."""

from informers.client import JSON_PATCH, MERGE_PATCH, Client
from informers.resource import Partial, Resource
from informers.transport import ApiError, Transport, credentials


class Objects:
    """A kind is spelled as in a manifest ("Pod"), or by its short name ("nmc", "ds")."""

    def __init__(self, kubeconfig, namespace="default"):
        self.client = Client(Transport(credentials(str(kubeconfig))))
        self.namespace = namespace
        self._kinds = {}

    def create(self, body):
        """apiVersion may be left out."""
        resource, _ = self._kind(body["kind"])
        path = self._path(body["kind"], "", body["metadata"].get("namespace"))
        return self._send("POST", path, body={"apiVersion": resource.api_version(), **body})

    def get(self, kind, name, namespace=None):
        """Return None for an object that does not exist."""
        return self._send("GET", self._path(kind, name, namespace), missing_ok=True)

    def list(self, kind, namespace=None, labels="", fields=""):
        """The namespace "" stands for all."""
        query = {"labelSelector": labels, "fieldSelector": fields}
        return self._send("GET", self._path(kind, "", namespace), query=query)["items"]

    def patch(self, kind, name, changes, namespace=None, status=False):
        """A dict is a merge patch, in which None deletes; a list is a JSON patch."""
        path = self._path(kind, name, namespace) + ("/status" if status else "")
        content_type = MERGE_PATCH if isinstance(changes, dict) else JSON_PATCH
        return self._send("PATCH", path, body=changes, content_type=content_type)

    def delete(self, kind, name, namespace=None, **options):
        """Options are those of DeleteOptions. It does not wait, and may be repeated."""
        self._send("DELETE", self._path(kind, name, namespace), body=options, missing_ok=True)

    def purge(self, kind):
        """Remove every object of the kind at once, whatever its finalizers. Return how many."""
        try:
            found = self.list(kind, namespace="")
        except (KeyError, ApiError) as error:
            if getattr(error, "code", 404) != 404:
                raise
            return 0  # The kind is not served.
        for meta in (each["metadata"] for each in found):
            path = self._path(kind, meta["name"], meta.get("namespace"))
            if meta.get("finalizers"):
                release = {"metadata": {"finalizers": None}}
                self._send("PATCH", path, body=release, content_type=MERGE_PATCH, missing_ok=True)
            self._send("DELETE", path, body={"gracePeriodSeconds": 0}, missing_ok=True)
        return len(found)

    def _send(self, method, path, missing_ok=False, **arguments):
        try:
            return self.client.transport.request(method, path, **arguments).json()
        except ApiError as error:
            if missing_ok and error.code == 404:
                return None
            raise

    def _path(self, kind, name, namespace):
        resource, namespaced = self._kind(kind)
        namespace = self.namespace if namespace is None else namespace
        return self.client.path(resource, namespace if namespaced else "", str(name))

    def _kind(self, kind):
        if kind not in self._kinds:
            self.discover()
        return self._kinds[kind]

    def discover(self):
        """Learn the kinds anew, as is needed once the server's versions have changed."""
        kinds = {}
        groups = self.client.get_json("/apis")["groups"]
        served = [(g["name"], g["preferredVersion"]["version"]) for g in groups]
        served += [(g["name"], v["version"]) for g in groups for v in g["versions"]]
        for group, version in dict.fromkeys([("", "v1"), *served]):
            path = f"/apis/{group}/{version}" if group else "/api/v1"
            for each in self.client.get_json(path)["resources"]:
                if "/" not in each["name"]:
                    resource = Resource(group, (version,), each["kind"], each["name"], Partial)
                    for name in (each["kind"], *each.get("shortNames", ())):
                        kinds.setdefault(name, (resource, each["namespaced"]))
        self._kinds = kinds
