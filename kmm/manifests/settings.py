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
    own_node: str = ""
    startup_taints: tuple[str, ...] = ()
    """The keys of those that the manager's own Pod tolerates."""

    def would_keep_manager_off(self, node: str, startup_taint: str) -> bool:
        """Only the manager lifts the taint, so one node must always be open to its next Pod."""
        return node == self.own_node and startup_taint not in self.startup_taints
