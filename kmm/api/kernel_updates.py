"""A Module's spec.kernelUpdates."""

from informers.resource import Value


class KernelUpdates(Value, frozen=True):
    prepare: bool = False
    """Watch each node for kernels that are installed and not yet running. Make the image for each,
    pull it to the node and check it there before the node boots that kernel."""
    hold_reboots: str = ""
    """For how long at most kured is kept from rebooting a node into a kernel that the Module cannot
    serve, such as 72h. It needs prepare. Unset holds nothing."""
