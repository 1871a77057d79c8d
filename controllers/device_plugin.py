"""Keeps a Module's device-plugin DaemonSets and status.devicePlugin."""

from controllers.helpers.plugin import PluginReconciler


class DevicePluginReconciler(PluginReconciler):
    role = "device-plugin"
    status_field = "devicePlugin"
