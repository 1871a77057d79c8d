"""The ConfigMap and Secrets that an image is made from.

They are read by name while it is being made, and never watched. A kubelet would only leave the
Pod pending for want of one, without a word in its status.
"""

import re
from dataclasses import dataclass, field

from controllers.runtime.backoff import is_refusal
from informers.client import Client
from informers.resource import Key, Resource, T
from informers.transport import ApiError
from kmm.api.core import CONFIG_MAPS, SECRETS, ConfigMap, Secret
from kmm.manifests.builder import PROXY_SECRET
from kmm.manifests.image_pods import (
    CA_KEY,
    DOCKERFILE_KEY,
    PULL_SECRET_KEY,
    ImageRequest,
    build_arguments,
)
from kmm.rules.images import logins, proxy
from kmm.rules.images.dockerfiles import missing_arguments
from kmm.rules.names import digest
from kmm.rules.text import truncate

_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")


@dataclass(frozen=True)
class Inputs:
    dockerfile: str = ""
    secrets: str = ""
    """Changes when a Secret or a CA does. It is made from Secrets' versions, not their contents."""
    missing: str = ""
    """What is missing or wrong, so that no Pod should start."""
    secret_values: tuple[bytes, ...] = field(default=(), repr=False)
    """What the image's Pods can read, and so may print."""


class InputReader:
    """Reads each object once, however many images use it. Make one for each reconcile."""

    def __init__(self, client: Client, namespace: str) -> None:
        self._client = client
        self._namespace = namespace
        self._config_maps: dict[str, ConfigMap | str] = {}
        self._secrets: dict[str, Secret | str] = {}

    def read(self, request: ImageRequest) -> Inputs:
        image, dockerfile, versions = request.image, "", []
        missing: list[str] = []
        values = list(proxy.credentials(request.proxy_logins.values()))
        if "@" in image.image and request.config.push_built_image:
            missing.append("an image that is made here needs a tag, not a digest")
        if not request.unsigned_image:
            missing.append("sign needs a build or an unsignedImage")
        if image.build:
            dockerfile = self._text(image.build.dockerfile_config_map.name, DOCKERFILE_KEY, missing)
            missing += missing_arguments(dockerfile, build_arguments(request.module, image))
        versions += [self._text(name, CA_KEY, missing) for name in request.ca_config_maps]
        for name, key in _secrets_of(request):
            secret = self._get(SECRETS, name, self._secrets)
            if isinstance(secret, str):
                missing.append(secret)
            elif key and key not in secret.data:
                missing.append(f'Secret "{name}" has no key "{key}"')
            else:
                versions.append(secret.metadata.resource_version)
                values += [secret.data[key]] if key else secret.data.values()
        if request.proxy_logins:
            # Enough to notice another password, and too little to confirm a guess.
            versions.append(digest(request.proxy_logins)[:4])
        problems = truncate("; ".join(dict.fromkeys(missing)))
        return Inputs(dockerfile, digest(versions), problems, tuple(dict.fromkeys(values)))

    def login(self, request: ImageRequest) -> logins.Login | None:
        """Return a copy of imageRepoSecret, if the builder would miss a login in the original."""
        name = request.config.image_repo_secret.name if request.config.image_repo_secret else ""
        secret = self._get(SECRETS, name, self._secrets)
        if isinstance(secret, str):
            return None
        # Base images are often named in build arguments.
        arguments = build_arguments(request.module, request.image).values()
        images = [request.image.image, request.unsigned_image, request.settings.sign_image]
        images += [each for each in arguments if "/" in each]
        return logins.for_builder(name, secret.data.get(PULL_SECRET_KEY, b""), images)

    def proxy_secret(self) -> Secret | None:
        """If it cannot be read, the attempt to create it puts the cause into the status."""
        found = self._get(SECRETS, PROXY_SECRET, self._secrets)
        return None if isinstance(found, str) else found

    def _text(self, config_map: str, key: str, missing: list[str]) -> str:
        """Return a ConfigMap's value, or add to `missing` why there is none."""
        found = self._get(CONFIG_MAPS, config_map, self._config_maps)
        text = "" if isinstance(found, str) else found.data.get(key, "")
        if not text:
            lacks_key = f'ConfigMap "{config_map}" has no key "{key}"'
            missing.append(found if isinstance(found, str) else lacks_key)
        return text

    def _get(self, resource: Resource[T], name: str, known: dict[str, T | str]) -> T | str:
        """Return the object, or why there is none."""
        if name not in known:
            key, what = Key(self._namespace, name), f'{resource.kind} "{name}"'
            try:
                # Without a name, the request would be for a list.
                found = self._client.get(resource, key) if _NAME.fullmatch(name) else None
                known[name] = found or f"{what} does not exist"
            except ApiError as error:
                if not is_refusal(error):
                    raise
                known[name] = f"{what} cannot be read: {error}"
        return known[name]


def _secrets_of(request: ImageRequest) -> list[tuple[str, str]]:
    """Return each Secret's name, with the key that it must have."""
    build, sign, login = request.image.build, request.image.sign, request.config.image_repo_secret
    wanted = [(each.name, "") for each in build.secrets] if build else []
    if sign:
        wanted += [(sign.key_secret.name, "key"), (sign.cert_secret.name, "cert")]
    if login and login.name:
        wanted.append((login.name, PULL_SECRET_KEY))
    return wanted
