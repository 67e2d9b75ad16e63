import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from steadycrew.server import create_app
from tests.support.web import serving

expect.set_options(timeout=30_000)

# Chromium heeds only the last `--disable-features`, so this starts with Playwright's own.
UNWANTED_FEATURES = (
    "AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,HttpsUpgrades,"
    "HttpsFirstBalancedModeAutoEnable,LensOverlay,MediaRouter,PaintHolding,ThirdPartyStoragePartitioning,"
    "SuppressFullscreenFromUnfocusedView,AvoidCorsURLLoaderRestartOnRedirect,OptimizationHints,"
    "NetworkTimeServiceQuerying,AimEnabled,PreconnectToSearch,"
    # Each new profile would render its address bar's pages, which costs more than most tests' own pages do.
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,PreloadTopChromeWebUI,InitialWebUI,"
    "WebUIReloadButton,SpareRendererForSitePerProcess"
)


@pytest.fixture
async def web(lab):
    async with serving(create_app(lab.client), lab.client) as served:
        yield served


@pytest.fixture(scope="session")
async def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if not program:
        pytest.skip("needs Chromium, on PATH or named in CHROMIUM")
    async with async_playwright() as playwright:
        # It can look up no name, so it reaches only the loopback addresses that a test gives it.
        arguments = [
            "--disable-quic",
            f"--disable-features={UNWANTED_FEATURES}",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
        ]
        launched = await playwright.chromium.launch(executable_path=program, args=arguments)
        yield launched
        await launched.close()


@pytest.fixture
async def open_page(browser, web):
    """Opens an address in a new profile. No page may fail in a script, or break the content policy."""
    contexts, faults = [], []

    async def opened(address, **options):
        contexts.append(context := await browser.new_context(**options))
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
        await page.goto(address)
        return page

    yield opened
    for context in contexts:
        await context.close()
    assert not faults


@pytest.fixture
def sign_in(open_page, web):
    async def signed_in(name, *roles, at="/", **options):
        token = (await web.caller(name, *roles)).token
        return await open_page(f"{web.url}/signin?token={token}&then={at}", **options)

    return signed_in
