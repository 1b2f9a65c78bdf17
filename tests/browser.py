"""Opens a page in headless Chromium, and collects its layout defects, console messages and network requests."""

import os
import shutil
from contextlib import contextmanager

import pytest

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

LAYOUT_CHECK_SCRIPT = """() => {
    const defects = [], root = document.documentElement;
    if (root.scrollWidth > root.clientWidth) defects.push(`the page scrolls sideways to ${root.scrollWidth} px`);
    for (const svg of document.querySelectorAll("svg")) {
        if (!svg.closest("[role=img]").getAttribute("aria-label")) defects.push("a figure has no text alternative");
        const frame = svg.getBoundingClientRect();
        const labels = [...svg.querySelectorAll("text")].map(text => [text.textContent, text.getBoundingClientRect()]);
        labels.forEach(([text, box], index) => {
            const overflow = Math.max(frame.left - box.left, box.right - frame.right, frame.top - box.top,
                                      box.bottom - frame.bottom);
            if (overflow > 1.5) defects.push(`"${text}" is cut`);
            for (const [otherText, other] of labels.slice(0, index)) {
                const overlapX = Math.min(box.right, other.right) - Math.max(box.left, other.left);
                const overlapY = Math.min(box.bottom, other.bottom) - Math.max(box.top, other.top);
                if (overlapX > 0 && overlapY > 3) defects.push(`"${text}" overlaps "${otherText}"`);
            }
        });
    }
    return defects;
}"""


@contextmanager
def launch_chromium():
    """Yield a headless Chromium browser. If none is installed, skip the test, or fail it in CI."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox does not start as root.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=CHROMIUM_FLAGS, chromium_sandbox=not is_root
        )
        yield browser
        browser.close()


@contextmanager
def open_page(browser, path, width, **options):
    """Open the local file `path` offline, `width` pixels wide, and yield (page, list of defect descriptions)."""
    page, defects = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options), []
    page.on("console", lambda message: defects.append(f"console: {message.text}"))
    page.on("pageerror", lambda error: defects.append(f"error: {error}"))
    page.on("request", lambda request: request.url == path.as_uri() or defects.append(f"request: {request.url[:80]}"))
    page.goto(path.as_uri())
    defects += page.evaluate(LAYOUT_CHECK_SCRIPT)
    yield page, defects
    page.close()
