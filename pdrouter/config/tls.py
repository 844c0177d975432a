"""TLS contexts from certificate files. A file that cannot be used is a ValueError."""

import ssl

from pdrouter.config.settings import Tls


def server_context(tls: Tls) -> ssl.SSLContext | None:
    """For clients. With a `ca_file`, each must show a certificate that it signed."""
    if tls == Tls():
        return None
    if tls.cert_file is None:
        raise ValueError("TLS for clients needs a certificate file")
    context = _context(ssl.Purpose.CLIENT_AUTH, tls)
    if tls.ca_file is not None:
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def client_context(tls: Tls) -> ssl.SSLContext:
    """For workers. Without a `ca_file`, the system's authorities are trusted."""
    return _context(ssl.Purpose.SERVER_AUTH, tls)


def peer_context(tls: Tls, accepts: bool) -> ssl.SSLContext:
    """For the link between replicas. Pods' addresses are in no certificate, so any that the
    authority signed will do."""
    if tls.cert_file is None or tls.ca_file is None:
        raise ValueError("the link between replicas needs a `cert_file` and a `ca_file`")
    context = _context(ssl.Purpose.CLIENT_AUTH if accepts else ssl.Purpose.SERVER_AUTH, tls)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def _context(purpose: ssl.Purpose, tls: Tls) -> ssl.SSLContext:
    # Python takes an empty name for none, and would trust the system's authorities.
    if "" in (tls.cert_file, tls.key_file, tls.ca_file):
        raise ValueError("the name of a TLS file is empty")
    if tls.key_file and not tls.cert_file:
        raise ValueError("a TLS key file needs its certificate file")
    try:
        context = ssl.create_default_context(purpose, cafile=tls.ca_file)
        if tls.cert_file is not None:
            # The empty password keeps OpenSSL from prompting for one.
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        files = ", ".join(filter(None, (tls.cert_file, tls.key_file, tls.ca_file)))
        raise ValueError(f"cannot load the TLS files ({files}): {error.strerror}") from None
    return context
