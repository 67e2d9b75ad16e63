"""Go through a crew's inbox, and ask about each approval: python answer_approvals.py support"""

import asyncio
import getpass
import sys

from steadycrew import Approval, Client, SteadycrewError
from steadycrew.errors import DecisionError


def show(approval: Approval) -> None:
    """A model wrote the arguments. `repr` spells out its line breaks and invisible characters."""
    print(f"{approval.agent} wants {approval.tool or approval.kind!r}: {approval.reason!r}")
    asked = approval.args if approval.tool else approval.payload
    lines = (
        [f"{key!r}: {value!r}" for key, value in asked.items()] if isinstance(asked, dict) else [repr(asked)]
    )
    # The longest first, so that it can't scroll a short one, such as an amount, off the screen.
    for line in sorted(lines, key=len, reverse=True):
        print(f"  {line}")


async def main(crew: str) -> None:
    async with await Client.connect() as client:
        for approval in (await client.approvals(crew, limit=1000)).items:
            if approval.kind == "question" or approval.needs:  # These are for a user, or for certain roles.
                continue
            show(approval)
            answer = await asyncio.to_thread(
                input, "Type y to approve, a reason to reject, or nothing to skip: "
            )
            try:
                if answer.strip().lower() in ("y", "yes"):
                    receipt = await client.approve(approval.id, by=getpass.getuser())
                elif answer.strip():
                    receipt = await client.reject(approval.id, by=getpass.getuser(), reason=answer)
                else:
                    continue
                print("Done." if receipt.confirmed else "Sent. It takes effect when a worker runs.")
            except DecisionError as error:
                print(error)
        print("That was the whole inbox.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        asyncio.run(main(sys.argv[1]))
    except SteadycrewError as error:
        sys.exit(f"{type(error).__name__}: {error}")
