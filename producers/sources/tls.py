"""The certificate authorities for a TLS camera, and the reason why its certificate is rejected."""

import os
import socket
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from producers.sources.base import SourceError

TLS_DEFAULT_PORTS = {"rtsps": 322, "rtmps": 443, "https": 443}
# PyAV's wheel has its own GnuTLS, which finds no CA store by itself on most distributions.
_SYSTEM_CA_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, RHEL
    "/etc/ssl/ca-bundle.pem",  # openSUSE
    "/etc/ssl/cert.pem",  # Alpine, macOS
)


def find_system_ca_file() -> Path | None:
    """OpenSSL's default file, which SSL_CERT_FILE overrides, or else the distribution's."""
    candidates = (ssl.get_default_verify_paths().cafile, *_SYSTEM_CA_FILES)
    return next((Path(path) for path in candidates if path and os.path.isfile(path)), None)


def create_tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Raises SourceError unless `ca_file` holds PEM certificates."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError as error:
        raise SourceError(f"ca_file {ca_file} holds no PEM certificate") from error
    except OSError as error:
        raise SourceError(f"cannot read ca_file {ca_file}: {error.strerror}") from error
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # FFmpeg does not apply these rules
    return context


def diagnose_tls_failure(url: str, ca_file: Path | None, timeout_seconds: float) -> str | None:
    """Repeat the handshake to learn its error, which FFmpeg reports only as EIO. None if TLS is not the cause."""
    try:
        parts = urlsplit(url)
        address = (parts.hostname, parts.port or TLS_DEFAULT_PORTS[parts.scheme])
        with socket.create_connection(address, timeout_seconds) as connection:
            create_tls_context(ca_file).wrap_socket(connection, server_hostname=parts.hostname).close()
    except ssl.SSLCertVerificationError as error:
        return (
            f"has a certificate that fails verification: {error.verify_message.rstrip('.')}. "
            "Renew it, or set the camera's ca_file to its issuer's certificate"
        )
    except ssl.SSLError as error:
        return f"fails the TLS handshake: {error.reason}. Check that this port uses TLS"
    except OSError, ValueError:
        return None
    return None
