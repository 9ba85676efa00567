# Node names, as `kubectl get nodes` gives them. The coordinator runs on the reference.
suspect: ""
reference: ""

# In place of those two, a sweep: of these nodes, or of all that have these labels when the chart is installed.
# The coordinator runs on the first.
nodes: []
selector: {}

# An image built from the project's Dockerfile.
image: ""
imagePullSecrets: []

# Each worker asks for this many, and the soak loads all that it gets. Set it to the node's own number.
gpus: 8
gpuResource: nvidia.com/gpu
# For the workers, where the default runtime gives a pod no GPU. On k3s: nvidia
runtimeClassName: ""

# Options for `pairing coordinator` or `pairing sweep`, over --preset soak. For example: ["--duration", "8h"]
args: []
# Keeps the metrics up after the end, for a last scrape.
linger: 1m

# An existing Secret: kubectl create secret generic pairing-token --from-literal=token="$(openssl rand -hex 16)"
token:
  secretName: pairing-token
  key: token

# The run folders. A claim that the chart makes is kept when the release is removed.
storage:
  existingClaim: ""
  className: ""
  size: 5Gi

# A folder on each node, writable by user 10001, in which a faulty node is marked for the fleet hooks.
stateDir: ""

# Beside those for a cordon and for the GPU taint, which are always there.
tolerations: []

podMonitor:
  enabled: false
  labels: {}
