"""One pass of a request through the engine."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing

from logitgate.server.engine.messages import Engine, EngineOutput, EngineRequest

type ChoiceOutput = tuple[int, EngineOutput]


class Attempt:
    """Runs one sequence for each choice, so that each has its own checked first token."""

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[EngineRequest],
        check_first_output: Callable[[EngineOutput], Awaitable[None]],
    ) -> None:
        self._engine, self._requests, self._check_first_output = (
            engine,
            requests,
            check_first_output,
        )
        self.token_count = 0

    def stream_outputs(self) -> AsyncGenerator[ChoiceOutput]:
        """Yield each output with its choice's index. Closing the generator aborts them all."""
        return self._run_sequence(0) if len(self._requests) == 1 else self._merge_sequences()

    async def _run_sequence(self, choice_index: int) -> AsyncGenerator[ChoiceOutput]:
        is_checked = False
        async with aclosing(self._engine.run_request(self._requests[choice_index])) as outputs:
            async for output in outputs:
                self.token_count += len(output.token_ids)
                if not is_checked:
                    await self._check_first_output(output)
                    is_checked = True
                yield choice_index, output

    async def _merge_sequences(self) -> AsyncGenerator[ChoiceOutput]:
        queue: asyncio.Queue[ChoiceOutput | Exception | None] = asyncio.Queue(len(self._requests))

        async def forward_outputs(choice_index: int) -> None:
            try:
                async with aclosing(self._run_sequence(choice_index)) as outputs:
                    async for output in outputs:
                        await queue.put(output)
            except Exception as error:
                await queue.put(error)
            else:
                await queue.put(None)

        tasks = [asyncio.create_task(forward_outputs(i)) for i in range(len(self._requests))]
        try:
            for _ in tasks:
                while item := await queue.get():
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
