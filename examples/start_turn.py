"""Start a turn and print its answer as it comes: python start_turn.py support "Refund order 1042" """

import asyncio
import sys

from steadycrew import Client, SteadycrewError


async def main(crew: str, message: str) -> None:
    async with await Client.connect() as client:
        turn = await client.send(crew, message)
        print(f"Started {turn.turn_id}", file=sys.stderr)
        async for event in turn.events():
            if event.type == "text" and event.visible:
                print(event.text, end="", flush=True)
            elif event.type == "reset" and event.visible:
                print(" [withdrawn]")
            elif event.approval and event.type == "approval":
                print(f"Waiting for a decision on {event.approval.id}", file=sys.stderr)
                print("Make it in the console's inbox, or with `steadycrew approve`.", file=sys.stderr)
        result = await turn.result()
        print(f"\n{result.status}, after {result.usage.model_calls} model calls")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        asyncio.run(main(*sys.argv[1:]))
    except SteadycrewError as error:
        sys.exit(f"{type(error).__name__}: {error}")
