"""The crew in configs/kitchen, on its script."""

import shutil

from tests.support.lab import ROOT


async def test_a_household_plans_meals_around_its_allergies(lab):
    shutil.copytree(ROOT / "configs/kitchen", lab.folder)
    await lab.serve(scripted=True)

    async def ask(message, session="week1"):
        return (await lab.run(message, session_id=session, user_id="home")).output

    assert await ask("I am allergic to peanuts", "first") == 'Allergies on record: ["peanuts"].'
    assert await ask("What can I cook in 30 minutes?") == (
        "You could cook: salmon and potatoes, shakshuka, spaghetti with tomatoes."
    )
    assert await ask("Plan chicken satay for 2") == "I could not do that: chicken satay contains peanuts"
    assert "sunflower" in await ask("What can I use instead of peanut butter?")
    assert await ask("Plan lentil curry for 3") == "Planned lentil curry for 3."
    await ask("Plan shakshuka for 2")
    await ask("My son is allergic to eggs")
    assert (await ask("Write the shopping list")).splitlines() == [
        "- coconut milk (ml): 300",
        "- onions: 2",
        "- red lentils (g): 210",
        "- rice (g): 225",
        "Left out: shakshuka, which contains eggs.",
    ]
    assert await ask("Write the shopping list", "week2") == "No meal is planned yet."

    assert await ask("Remember that we love lemons") == "Stored."
    assert await ask("What do you remember?", "week2") == "You last told me: we love lemons."
    assert await ask("Forget the lemons", "week2") == "Deleted."

    turn = await lab.send("I am no longer allergic to peanuts", user_id="home")
    await lab.client.reject((await lab.approval(turn)).id, by="doctor")
    assert (await turn.result()).slots == {"allergies": ["eggs", "peanuts"]}
