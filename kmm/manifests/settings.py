"""What the manager's configuration and environment tell the reconcilers."""

from dataclasses import dataclass, field

KUBELET_ROOT_DIR = "/var/lib/kubelet"


@dataclass(frozen=True)
class Settings:
    worker_image: str
    build_image: str
    sign_image: str
    run_as_user: int
    se_linux_type: str
    firmware_host_path: str
    gc_delay: float
    proxy: dict[str, str] = field(default_factory=dict, repr=False)
    """The proxy variables that builders get. They may hold a password."""
    managed: bool = False
    """The cluster is a spoke: its hub makes the images, and is told of its kernels."""
    kubelet_root_dir: str = KUBELET_ROOT_DIR
