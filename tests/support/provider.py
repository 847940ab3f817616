"""An identity provider on loopback. It signs with joserfc, while the server uses PyJWT."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from joserfc import jwk, jws

ISSUER = "https://id.example.com"
_CURVES = {"ES256": "P-256", "ES384": "P-384", "ES512": "P-521"}
_RSA_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")


class IdentityProvider:
    """Serves OIDC discovery and a JWKS, and signs tokens with the JWKS's keys."""

    def __init__(self, tls=None):
        self._tls = tls
        self.redirects = {}
        """The `Location` for each path that redirects."""
        self.required_token = None
        self.authorizations = []
        """The Authorization header of each request, or None."""

    def __enter__(self):
        self.rotate_keys()
        self.fetch_count, self.answering = 0, threading.Event()
        self.answering.set()
        provider = self

        class ProviderHandler(BaseHTTPRequestHandler):
            def do_GET(self):
                provider.fetch_count += 1
                provider.authorizations.append(self.headers["Authorization"])
                if provider.answering.is_set():
                    self.send_document()
                provider.answering.wait()

            def send_document(self):
                token = provider.required_token
                if token and self.headers["Authorization"] != f"Bearer {token}":
                    self.send_error(401)
                elif self.path in provider.redirects:
                    self.send_response(302)
                    self.send_header("Location", provider.redirects[self.path])
                    self.end_headers()
                else:
                    is_discovery = self.path.endswith("/.well-known/openid-configuration")
                    document = json.dumps(provider.metadata) if is_discovery else provider.jwks
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(document.encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), ProviderHandler)
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        self.origin = f"{'https' if self._tls else 'http'}://127.0.0.1:{self._server.server_port}"
        url = f"{self.origin}/jwks"
        self.metadata = {"issuer": f"{self.origin}/realm/", "jwks_uri": url}
        self.config = {"issuer": ISSUER, "audience": ["logitgate", "chat"], "jwks": url}
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def jwks(self):
        distinct = {key.kid: key for key in self.keys.values()}
        return json.dumps({"keys": [key.as_dict(private=False) for key in distinct.values()]})

    def rotate_keys(self):
        def create_parameters():
            return {"kid": str(time.time_ns())}

        self.keys = dict.fromkeys(
            _RSA_ALGORITHMS, jwk.RSAKey.generate_key(2048, create_parameters())
        )
        self.keys |= {
            alg: jwk.ECKey.generate_key(curve, create_parameters())
            for alg, curve in _CURVES.items()
        }
        self.keys["EdDSA"] = jwk.OKPKey.generate_key("Ed25519", create_parameters())

    def create_token(self, algorithm="ES256", key=None, header=None, **claims):
        key = key or self.keys[algorithm]
        defaults = {"iss": ISSUER, "aud": "logitgate", "sub": "ann", "exp": time.time() + 600}
        body = json.dumps({k: v for k, v in (defaults | claims).items() if v is not None})
        kid = self.keys.get(algorithm, self.keys["RS256"]).kid
        header = {"alg": algorithm, "kid": kid} | (header or {})
        return jws.serialize_compact(header, body, key, algorithms=[algorithm])
