"""What both ends of a session agree on: the version, the limits and the names."""

PROTOCOL = 2
SERVICE = "pairing.v1.Coordinator"
METHOD = "Session"
MAX_FRAME_BYTES = 4 << 20
CHUNK_BYTES = 1 << 20
ALL_PROBES = 2**63
HEARTBEAT_SECONDS = 1.0
DEFAULT_ADDRESS = "127.0.0.1:7411"
TOKEN_HEADER = "pairing-token-bin"
