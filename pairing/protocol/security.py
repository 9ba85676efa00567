"""The token and the TLS files, which the coordinator and the workers are given alike."""

import os
import ssl
from pathlib import Path

from pairing.config.options import Options
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import UsageError, file_errors

_LONGEST_TOKEN = 1024


class Security(Options):
    token_file: Path | None = None
    """A file that holds the shared token, in place of the PAIRING_TOKEN variable."""
    tls_cert: Path | None = None
    """This process's certificate, as PEM. On the coordinator it turns TLS on."""
    tls_key: Path | None = None
    """That certificate's private key."""
    tls_ca: Path | None = None
    """The authority that the other end must be certified by. On the coordinator it asks for mutual TLS."""

    def token(self) -> str:
        token = os.environ.get(TOKEN_VARIABLE, "")
        if self.token_file:
            with file_errors(f"--token-file {self.token_file}"), self.token_file.open(encoding="utf-8-sig") as file:
                token = file.read(2 * _LONGEST_TOKEN)
            if not token.strip():
                raise UsageError(f"--token-file {self.token_file} is empty")
        if len(token.strip()) > _LONGEST_TOKEN or not token.strip().isprintable():
            raise UsageError(f"the token must be one line of at most {_LONGEST_TOKEN} characters")
        return token.strip()

    def pem_files(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """The authority, key and certificate. They are tried here, since gRPC would not say what is wrong."""
        if bool(self.tls_cert) != bool(self.tls_key):
            raise UsageError("--tls-cert and --tls-key go together")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if self.tls_ca:
            with file_errors(f"--tls-ca {self.tls_ca}"):
                context.load_verify_locations(self.tls_ca)
        if self.tls_cert:
            with file_errors(f"--tls-cert {self.tls_cert} with --tls-key {self.tls_key}"):
                context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        authority, key, certificate = (
            path.read_bytes() if path else None for path in (self.tls_ca, self.tls_key, self.tls_cert)
        )
        return authority, key, certificate
