"""The FastAPI app. None of stock vLLM's routers is in it."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.wire import ErrorResponse
from logitgate.server.errors import format_validation_errors
from logitgate.server.http import apis, approvals, audit, gates, operations
from logitgate.server.http.middleware import RequestMiddleware, build_error_response
from logitgate.server.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="logitgate",
        version=version("logitgate"),
        # Both documentation pages load scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"model": ErrorResponse}},
    )
    app.state.service = service
    for module in (apis, gates, audit, approvals, operations):
        app.include_router(module.router)
    app.add_middleware(RequestMiddleware, service=service)
    cors = service.config.cors
    if cors.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors.origins,
            allow_methods=cors.methods,
            allow_headers=cors.headers,
            allow_credentials=cors.credentials,
            expose_headers=["X-Request-Id", "Request-Id", "Retry-After"],
        )
    app.add_exception_handler(RequestValidationError, _handle_framework_error)
    app.add_exception_handler(HTTPException, _handle_framework_error)
    return app


async def _handle_framework_error(request: Request, error: Exception) -> Response:
    context = request.scope["context"]
    if isinstance(error, RequestValidationError):
        return build_error_response(
            context, RequestError("invalid_request", format_validation_errors(error.errors()))
        )
    assert isinstance(error, HTTPException)
    request_error = RequestError("no_route", f"{error.detail}. See /openapi.json.")
    response = build_error_response(context, request_error, error.status_code)
    response.headers.update(error.headers or {})
    return response
