"""Decorators that turn one definition of an API call into a blocking and an asyncio method.

The decorated function sends nothing: it returns a call. The class that it is accessed through
decides how the call is sent, and the overloads of `__get__` give each class its own return type.
"""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, overload

from logitgate.clients.transport import (
    AsyncTransport,
    PagedCall,
    SingleCall,
    StreamCall,
    SyncTransport,
)


class _MethodPair:
    """A descriptor that holds one method for each transport."""

    def __init__(
        self,
        build_call: Callable[..., object],
        sync_method: Callable[..., object],
        async_method: Callable[..., object],
    ) -> None:
        # For help(). The return annotation of `build_call` is that of the call, not the result.
        signature = inspect.signature(build_call).replace(return_annotation=inspect.Signature.empty)
        for method in (sync_method, async_method):
            functools.update_wrapper(method, build_call)
            vars(method)["__signature__"] = signature
        self._sync_method = sync_method
        self._async_method = async_method

    def _bind_method(self, client: object, owner: type) -> Any:
        is_async = issubclass(owner, AsyncTransport)
        method = self._async_method if is_async else self._sync_method
        return method.__get__(client, owner)


class Operation[**P, Result](_MethodPair):
    """A method that returns one result, or on an `AsyncTransport` a coroutine of it."""

    def __init__(self, build_call: Callable[Concatenate[Any, P], SingleCall[Result]]) -> None:
        def send_sync(client: SyncTransport, /, *args: P.args, **kwargs: P.kwargs) -> Result:
            return client._send_call(build_call(client, *args, **kwargs))

        async def send_async(
            client: AsyncTransport, /, *args: P.args, **kwargs: P.kwargs
        ) -> Result:
            return await client._send_call(build_call(client, *args, **kwargs))

        super().__init__(build_call, send_sync, send_async)

    @overload
    def __get__(self, client: SyncTransport, owner: type) -> Callable[P, Result]: ...

    @overload
    def __get__(
        self, client: AsyncTransport, owner: type
    ) -> Callable[P, Coroutine[Any, Any, Result]]: ...

    @overload
    def __get__(self, client: None, owner: type) -> Callable[Concatenate[Any, P], Any]: ...

    def __get__(self, client: object, owner: type) -> Any:
        return self._bind_method(client, owner)


class IteratorOperation[**P, Item](_MethodPair):
    """A method that iterates over pages or events, with `async for` on an `AsyncTransport`."""

    def __init__(
        self, build_call: Callable[Concatenate[Any, P], PagedCall[Item] | StreamCall[Item]]
    ) -> None:
        def iter_items(
            client: SyncTransport | AsyncTransport, /, *args: P.args, **kwargs: P.kwargs
        ) -> Iterator[Item] | AsyncIterator[Item]:
            call = build_call(client, *args, **kwargs)
            if isinstance(call, StreamCall):
                return client._iter_events(call)
            return client._iter_pages(call)

        super().__init__(build_call, iter_items, iter_items)

    @overload
    def __get__(self, client: SyncTransport, owner: type) -> Callable[P, Iterator[Item]]: ...

    @overload
    def __get__(self, client: AsyncTransport, owner: type) -> Callable[P, AsyncIterator[Item]]: ...

    @overload
    def __get__(self, client: None, owner: type) -> Callable[Concatenate[Any, P], Any]: ...

    def __get__(self, client: object, owner: type) -> Any:
        return self._bind_method(client, owner)
