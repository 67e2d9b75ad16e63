"""Recording turns and running cases in this process, on the lab's servers."""

import textwrap

from steadycrew import load_crew
from steadycrew.cases.reading import read_cases
from steadycrew.evals.running import Eval
from steadycrew.worker.local.servers import Servers


def servers_of(lab):
    return Servers(lab.addresses["temporal"], "", lab.addresses["redis"])


def write_cases(folder, text):
    (folder / "cases.yaml").write_text(textwrap.dedent(text))
    return folder / "cases.yaml"


async def recorded(lab, *turns):
    return "".join([await lab.client.record(turn.turn_id) for turn in turns])


async def evaluate(lab, text, **options):
    """The results of these cases on the crew that is in the lab's folder now."""
    await lab.stop()
    cases = read_cases(write_cases(lab.folder, text))
    return await Eval(load_crew(lab.folder), cases, **{"jobs": 8, **options}).run(servers_of(lab))


async def failures(lab, text, **options):
    """For each case, what its failure says, or "" if it passed."""
    return ["" if one.passed else one.failure() for one in await evaluate(lab, text, **options)]
