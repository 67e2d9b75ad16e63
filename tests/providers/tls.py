"""TLS in front of a plain server on loopback, with a certificate that is made on the spot."""

import asyncio
import ssl
from contextlib import asynccontextmanager, closing, suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

HOST = "127.0.0.1"


@asynccontextmanager
async def tls_front(server_port, folder):
    """Yields the port, and a client's SSL context that trusts it."""

    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def relay(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(HOST, server_port)
        await asyncio.gather(copy(from_client, to_server), copy(from_server, to_client))

    (file := folder / "key-and-certificate.pem").write_bytes(_key_and_certificate())
    serving, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    serving.load_cert_chain(file)
    trusting.load_verify_locations(file)
    with closing(await asyncio.start_server(relay, HOST, 0, ssl=serving)) as server:
        yield server.sockets[0].getsockname()[1], trusting


def _key_and_certificate():
    key, name, now = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=test"), datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))]), critical=False)
        .sign(key, None)
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private + certificate.public_bytes(Encoding.PEM)
