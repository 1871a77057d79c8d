"""The allow-lists. A new field or reason stays out of the bundle until it is added here."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


WHOLE = _words("""
    labels finalizers ownerReferences involvedObject related source series
    selector selectors nodeSelector moduleSelector podSelector affinity tolerations taints
    resources allocatedResources capacity allocatable overhead requests constraints
    nodeInfo addresses daemonEndpoints features runtimeHandlers podIPs hostIPs
    securityContext user ports volumeMounts resourceClaims resourceClaimStatuses updateStrategy
    valueFrom envFrom imagePullSecrets imageRepoSecret secrets keySecret certSecret
    hostPath emptyDir configMap secret projected downwardAPI persistentVolumeClaim
    grpc tcpSocket attributes pool reservedFor results sharedCounters consumesCounters
    registryTLS baseImageRegistryTLS unsignedImageRegistryTLS dockerfileConfigMap kanikoParams
    builtFor windows dependents unhealthy
    metrics leaderElection job worker client
""")
"""Fields that hold nothing but names, references, quantities and switches, however deep."""

OBJECTS = _words("""
    metadata spec status template conditions
    containers initContainers container initContainer env volumes buildArgs httpHeaders
    startupProbe livenessProbe readinessProbe lifecycle postStart preStop httpGet exec
    containerStatuses initContainerStatuses state lastState running waiting terminated
    moduleLoader devicePlugin dra deviceClasses upgradePolicy healthCheck rollout
    kernelMappings fallbackKernelMappings modprobe args rawArgs build sign
    modules nodes config images imagesStates earlierImages devices basic allocation opaque
    heldRemoval repair nodeFaults kernelUpdates
""")
"""Fields with a schema that we know, whose own fields are judged one by one."""

STRINGS = _words("""
    apiVersion kind name generateName namespace uid resourceVersion type status phase state action
    image imageID containerID containerImage unsignedImage imagePullPolicy names version
    node nodeName kernel kernelVersion kernelsAwaitingImages architecture instanceType group bootId
    serviceAccount serviceAccountName restartPolicy dnsPolicy schedulerName priorityClassName
    preemptionPolicy terminationMessagePath terminationMessagePolicy qosClass podIP hostIP
    podCIDR podCIDRs port scheme reportingComponent reportingInstance holderIdentity
    literal regexp moduleName dirName firmwarePath modprobedDir modulesLoadingOrder filesToSign
    inTreeModulesToRemove inTreeModuleToRemove unloadFrom firmwareFolder startupTaint unsignedTags
    driver driverName draDriver device extendedResourceName resourceNames resourceClaimTemplateName
    strategy maxUnavailable maxRemovals drain reload topologyKey
    revision pluginRevision lastGoodRevision attempt canary lostCanaries plugin role workerImage
    needs takesOver digest repair repairs steps maxUnhealthy holdReboots
    verificationStatus verificationStage healthProbeBindAddress
""")
"""Fields whose strings are names, or come from a fixed set."""

RECORD_ENDS_AT = _words("container initContainer volumes deviceClasses config spec")
"""Where one of KMM's own records quotes a user's spec."""

MESSAGES = _words("message note detail statusReason waitingFor failure fault why reason text")
"""Free text. It is judged by its reason, which tells who wrote it."""

LOG_STRINGS = _words("level logger controller key module pod labels identity lease task config_map")
LOG_TEXTS = _words("event error exception")
"""The fields of the manager's log that hold its own words, a library's or the API server's."""

ANNOTATIONS = _words("dra-driver worker-module-version outcome-reported modules-order fleet-turn")
"""KMM's annotations whose text is a name."""

VARIABLES = re.compile(
    r"RELATED_IMAGE_(BUILD|SIGN|WORKER)|KMM_(LOG_LEVEL|ARCH|MANAGED)|KERNEL_(FULL_)?VERSION"
    r"|MOD_NAME(SPACE)?|CDI_ROOT|KUBELET_(REGISTRAR|PLUGINS)_DIRECTORY_PATH|HEALTHCHECK_PORT"
    r"|DKMS_(NAME|VERSION)|(UNSIGNED_|SIGNER_)?IMAGE|--config"
)
"""The variables, build arguments and flags that KMM sets itself."""

SETTING = re.compile(r"-?[0-9]{1,3}|(?i:true|false|yes|no|on|off|y|n)|")
"""A value that is too small to be a credential."""

DISTINCT_REASONS = _words("""
    LoadFailed UnloadFailed RebootFailed PullFailed WriteFailed NoKernelMapping InvalidSpec
    WaitingForVersionLabel WaitingForDependency WaitingForImage WaitingForHolders
    WaitingForDependents WaitingForTaint WaitingForTurn WaitingForReboot WaitingForOwner
    WaitingForWindow SharedDriver NodeDown NodePressure StartingPlugin StoppingPlugin RemovalHeld
    RevisionLost WaitingForDevices NeedsReboot
""")
"""Those of the REASONS that count inside a message too, as no other program would print them."""

REASONS = DISTINCT_REASONS | _words("""
    NotSelected Tainted OptedOut KeptUntilReboot Skipped Pulling Draining Cancelling Unloading
    Rebooting Loading Paused AllNodesReady NoEligibleNodes NoFailures NotStalled UpToDate Deleting
    DeletionProtected RolloutAborted UnknownVariable DeviceClassConflict DRANotServed LabellingNodes
    ModuleLoaded ModuleUnloaded WorkerWarning UpgradeStarted DrainTimedOut Recovered Evicted
    BuildCreated BuildSucceeded BuildFailed SignCreated SignSucceeded SignFailed ImageNotPullable
    TooManyUnhealthy RevisionInDoubt MixedDigests NodeRecovered ModulesHealthy CheckFailed
    NoComingKernel NotWatched Prepared WaitingForNode RebootsHeld HoldExpired RebootHoldExpired
    UpdatingPlugin ExtendedResourceNotSupported Success
    Scheduled FailedScheduling Unschedulable Pulled Created Started Killing Failed BackOff
    FailedMount FailedCreate FailedCreatePodSandBox SuccessfulCreate SuccessfulDelete
    ErrImagePull ImagePullBackOff ErrImageNeverPull InvalidImageName CrashLoopBackOff
    CreateContainerConfigError ContainersNotReady ContainersNotInitialized UnexpectedAdmissionError
    KubeletReady KubeletNotReady NodeStatusUnknown NodeReady NodeNotReady RegisteredNode Rebooted
    KubeletHasSufficientMemory KubeletHasNoDiskPressure KubeletHasSufficientPID
""")
"""The reasons whose message only KMM, its worker or Kubernetes has written."""

ACTIONS = frozenset(
    {"loaded", "unloaded", "evict", "taint", "release", "report recovery", "keep image"}
    | {"look for image", "ask registry", "build", "sign", "build failed", "sign failed"}
)
"""The lines of the manager's log whose reason is a sentence of its own."""

IMAGE_PROBLEMS = re.compile(r'could not ask the registry: |(Secret|ConfigMap) "|creating the Pod ')
"""How an image's message starts when it quotes no builder."""
