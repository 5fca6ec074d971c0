"""An API server, an OIDC issuer and a proxy that record who comes, and the certificates that they use."""

import asyncio
import base64
import contextlib
import datetime
import ipaddress
import json
import ssl
import threading
import time
from typing import NamedTuple

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gangflow.core.aio import cancel

NAME = "api.cluster.test"
PEM = serialization.Encoding.PEM


class Certificate:
    def __init__(self, name, issuer=None, is_authority=False):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        issuer = issuer or self
        span = datetime.datetime(2000, 1, 1), datetime.datetime(2100, 1, 1)
        made = x509.CertificateBuilder(
            issuer._name, self._name, self._key.public_key(), x509.random_serial_number(), *span
        )
        made = made.add_extension(x509.BasicConstraints(is_authority, None), True)
        hosts = [x509.DNSName(NAME), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        made = made.add_extension(x509.SubjectAlternativeName(hosts), False)
        self.pem = made.sign(issuer._key, hashes.SHA256()).public_bytes(PEM).decode()
        self.key = self._key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ).decode()
        self.data = encoded(self.pem)


def encoded(text):
    return base64.b64encode(text.encode()).decode()


ROOT = Certificate("root", is_authority=True)
INTERMEDIATE = Certificate("intermediate", ROOT, is_authority=True)
SERVER = Certificate("server", INTERMEDIATE)


def jwt(name, seconds):
    """An unsigned ID token that is good for so long."""
    claims = json.dumps({"sub": name, "exp": int(time.time()) + seconds})
    return f"e30.{base64.urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.c2ln"


class Visitor(NamedTuple):
    authorization: str | None = None
    certificate: str | None = None  # its common name
    acts_as: tuple = ()


async def _cancel_other_tasks():
    await cancel(asyncio.all_tasks() - {asyncio.current_task()})


class Peers:
    """One TLS port is both the API server and the issuer. The proxy takes every tunnel there."""

    def __init__(self, folder, host):
        self._host = host
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        chain = folder / "server.pem"
        chain.write_text(SERVER.pem + INTERMEDIATE.pem + SERVER.key)
        self._tls.load_cert_chain(chain)
        self._tls.load_verify_locations(cadata=ROOT.pem)
        self._tls.verify_mode = ssl.CERT_OPTIONAL
        self.wants_client_in_form = False
        self.rotates = True
        self.new_token = jwt("renewed", 3600)
        self.forget()

    def forget(self):
        self.visitors = []
        self.tunnels = []
        self.grants = []
        self.refresh_token = "refresh-0"

    @contextlib.contextmanager
    def serving(self):
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        stack = contextlib.AsyncExitStack()
        asyncio.run_coroutine_threadsafe(self._start(stack), loop).result()
        yield self
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()

    async def _start(self, stack):
        stack.push_async_callback(_cancel_other_tasks)  # a tunnel stays open for as long as its client likes
        runner = web.ServerRunner(web.Server(self._answer), shutdown_timeout=0.01)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        for tls in (self._tls, None):
            await web.TCPSite(runner, self._host, 0, ssl_context=tls).start()
        self.port, self.plain_port = (address[1] for address in runner.addresses)
        self.url = f"https://{self._host}:{self.port}"
        for name, scheme, tls in (("proxy", "http", None), ("tls_proxy", "https", self._tls)):
            proxy = await asyncio.start_server(self._tunnel, "127.0.0.1", 0, ssl=tls)
            stack.callback(proxy.close)
            setattr(self, name, f"{scheme}://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")

    async def _answer(self, request):
        if request.path == "/.well-known/openid-configuration":
            return web.json_response({"token_endpoint": f"{self.url}/token"})
        if request.path == "/token":
            return self._grant(request.headers.get("Authorization"), dict(await request.post()))
        certificate = request.transport.get_extra_info("peercert")
        acts_as = sorted((key.lower(), value) for key, value in request.headers.items() if "Impersonate" in key)
        name = certificate["subject"][0][0][1] if certificate else None
        visitor = Visitor(request.headers.get("Authorization"), name, tuple(acts_as))
        self.visitors.append(visitor)
        if "revoked" in str(visitor):
            return web.json_response({}, status=401)
        if "Upgrade" not in request.headers:
            return web.json_response({})
        stream = web.WebSocketResponse(protocols=["v5.channel.k8s.io"])
        await stream.prepare(request)
        await stream.send_bytes(b'\x03{"status": "Success"}')
        return stream

    def _grant(self, authorization, form):
        self.grants.append((authorization, form))
        if self.wants_client_in_form and "client_id" not in form:
            return web.json_response({"error": "invalid_client"}, status=401)
        if form["refresh_token"] != self.refresh_token:
            return web.json_response({"error": "invalid_grant", "error_description": str(form)}, status=400)
        answer = {"access_token": "unused", "token_type": "Bearer", "id_token": self.new_token}
        if self.rotates:
            self.refresh_token = f"refresh-{len(self.grants)}"
            answer["refresh_token"] = self.refresh_token
        return web.json_response(answer)

    async def _tunnel(self, reader, writer):
        async def copy(source, sink):
            with contextlib.suppress(OSError), contextlib.closing(sink):
                while data := await source.read(1 << 16):
                    sink.write(data)

        first, *headers = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
        login = [line.split()[-1] for line in headers if "authorization" in line.lower()]
        self.tunnels.append((first.split()[1], *login))
        from_server, to_server = await asyncio.open_connection(self._host, self.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, to_server), copy(from_server, writer))
