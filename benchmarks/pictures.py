"""Makes the manual's pictures, with the Chromium on the PATH: python -m benchmarks.pictures"""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import planner
from benchmarks import choosing

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    params, *batch = choosing.shapes()
    top = [f"blocks/{k}" for k in range(choosing.BLOCKS - 4, choosing.BLOCKS)]
    views: dict[str, planner.Plan | planner.Comparison] = {
        "plan": planner.compile(choosing.loss_fn, params, *batch, trainable=top),
        "choices": planner.compare(choosing.loss_fn, params, *batch),
    }
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 830, "height": 100}, device_scale_factor=1.5)
        for name, view in views.items():
            file = Path(folder, f"{name}.html")
            view.save_html(file)
            page.goto(file.as_uri())
            page.screenshot(path=DOCS / f"{name}.png", full_page=True)


if __name__ == "__main__":
    main()
