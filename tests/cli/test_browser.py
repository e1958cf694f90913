"""The page in a real browser, held against its logs. Skipped without Chromium and its driver."""

import json
import math
import os
import random
import shutil

import pytest
from plotly.offline import get_plotlyjs

from stepwatch.cli import main
from stepwatch.cli.report import page as rendering

webdriver = pytest.importorskip("selenium.webdriver")
WebDriverWait = pytest.importorskip("selenium.webdriver.support.ui").WebDriverWait

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1300,1200",
]
CSS = "css selector"
FOLDER = "llama-3-8b-instruct_lora-r16_alpaca-cleaned_lr{}_bs128_warmup500_cosine"
LAYERS = [
    f"base_model.model.model.layers.{number}.self_attn.{part}_proj.lora_A.default.weight"
    for number in (2, 10)
    for part in "qv"
]
SPIKE, LAYER_SPIKE = 12_345, 777


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Given the driver's path, selenium downloads nothing and sends no statistics.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


class Tab:
    """Charts go by their place on the page."""

    def __init__(self, browser):
        self.browser = browser

    def open(self, path):
        self.browser.get(path.as_uri())
        self.wait()

    def js(self, script, *args):
        return self.browser.execute_script(script, *args)

    def wait(self, condition="true"):
        script = f"return document.body.dataset.drawn && {condition}"
        WebDriverWait(self.browser, 60, 0.05).until(lambda _: self.js(script))

    def emulate(self, width=1300, scheme="light"):
        size = {"width": width, "height": 1200, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def texts(self, selector, chart=None):
        root = "document" if chart is None else f"plots[{chart}].parentElement"
        script = f"return [...{root}.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.js(script, selector)

    def click(self, selector):
        self.js("scrollTo(0, 0)")
        self.browser.find_element(CSS, selector).click()
        self.wait()

    def zoom(self, first, last):
        script = "[form.from.value, form.to.value] = arguments;"
        self.js(script + "form.dispatchEvent(new Event('change'))", first, last)
        self.wait()

    def spots(self, chart, points):
        """Where plotly has put each (step, value), in the window."""
        script = """
            const plot = plots[arguments[0]], {xaxis, yaxis} = plot._fullLayout;
            plot.scrollIntoView({block: "center"});
            const {left, top} = plot.getBoundingClientRect();
            return arguments[1].map(([x, y]) =>
                [left + xaxis._offset + xaxis.d2p(x), top + yaxis._offset + yaxis.d2p(y)]);
        """
        return self.js(script, chart, points)

    def hover(self, chart, points):
        """For each point, the tooltip's rows as (step, name, value or note)."""
        script = """
            return arguments[1].map(([clientX, clientY]) => {
                const event = new PointerEvent("pointermove", {clientX, clientY});
                plots[arguments[0]].dispatchEvent(event);
                return tooltip.hidden ? [] : [...tooltip.querySelectorAll("p")].map((p) => [
                    Number(p.parentElement.firstChild.textContent.slice(5)),
                    p.firstChild.textContent,
                    p.lastChild.textContent || p.children[1].textContent,
                ]);
            });
        """
        return self.js(script, chart, self.spots(chart, points))

    def line(self, chart):
        """The first curve's points as they are drawn, with None for a break."""
        trace = self.js(f"return plots[{chart}].data[0]")
        return list(zip(trace["x"], trace["y"], strict=True))


def long_run(count, evaluate_every, scale):
    rng, rows = random.Random(count), {}
    for step in range(1, count + 1):
        row = rows[step] = {"train/loss": 2 + 900 / (step + 300) + rng.uniform(0, 0.1)}
        row["tokens"] = 1_234_567 * step
        if step % evaluate_every == 0:
            row["eval/loss"] = 2 + 900 / (step + 300)
        row |= {f"grad/l2/{layer}": scale * rng.uniform(1, 2) for layer in LAYERS}
    return rows


@pytest.fixture(scope="module")
def logs():
    """Two runs by step, with the first one's troubles far apart."""
    first = long_run(20_000, 100, 1)
    first[SPIKE] |= {"train/loss": 9, "spike/train/loss": 1}
    first[LAYER_SPIKE][f"grad/l2/{LAYERS[0]}"] = 25
    for step, row in first.items():
        if 5000 <= step < 5061:
            row[f"grad/l2/{LAYERS[2]}"] = 0
        if 500 < step <= 19_500:
            del row[f"grad/l2/{LAYERS[3]}"], row["tokens"]
        if 16_000 <= step < 18_000:
            row["train/loss"] = math.nan
    first[9000]["eval/loss"] = math.nan
    return first, long_run(24_000, 110, 100)


@pytest.fixture(scope="module")
def long_page(browser, logs, tmp_path_factory):
    """With so little room that the layers are thinned."""
    folder = tmp_path_factory.mktemp("logs")
    paths = [folder / FOLDER.format(rate) / "rows.jsonl" for rate in ("3e-4", "1e-4")]
    for path, rows in zip(paths, logs, strict=True):
        path.parent.mkdir()
        path.write_text("".join(json.dumps({"step": s} | row) + "\n" for s, row in rows.items()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rendering, "PAGE_SIZE", len(get_plotlyjs().encode()) + 450_000)
        assert main(["report", *map(str, paths), "-o", str(folder / "long.html")]) == 0
    return folder / "long.html"


LOSS, EVALUATION, MAP, OTHER_MAP, TOKENS = range(5)
NAMES = ["…lr3e-4…", "…lr1e-4…"]


@pytest.fixture
def tab(browser):
    yield Tab(browser)
    assert browser.get_log("browser") == []  # no script error, and no blocked request


@pytest.fixture
def long(tab, long_page):
    if tab.browser.current_url != long_page.as_uri():
        tab.emulate()
        tab.open(long_page)
    if tab.js("return !form.all.disabled"):
        tab.click("#zoom button")
    return tab


def test_verdicts_come_first_and_nothing_is_fetched(long):
    assert long.texts("h3") == ["train/loss", "eval/loss", "grad/l2", "grad/l2", "tokens"]
    tops = [long.browser.find_element(CSS, each).rect["y"] for each in ("#findings", ".plot")]
    assert tops == sorted(tops)
    assert long.js("return performance.getEntriesByType('resource')") == []
    findings = long.texts(".finding")
    for key, step, other in ("train/loss", 16_000, 9000), ("eval/loss", 9000, 16_000):
        [told] = [each for each in findings if "NaN or infinity" in each and key in each]
        assert str(step) in told and str(other) not in told


@pytest.mark.parametrize(("chart", "key"), [(LOSS, "train/loss"), (EVALUATION, "eval/loss")])
def test_each_value_is_under_its_own_step(long, logs, chart, key):
    steps = range(100, 24_000, 419)
    tooltips = long.hover(chart, [(step, 2.5) for step in steps])
    told = long.spots(chart, [(rows[0][0], 2.5) for rows in tooltips])
    under_pointer = long.spots(chart, [(step, 2.5) for step in steps])
    assert [x for x, _ in told] == pytest.approx([x for x, _ in under_pointer], abs=5)  # Pixels.
    for pointed, rows in zip(steps, tooltips, strict=True):
        assert len(rows) == 2 or pointed > 20_000
        for step, name, value in rows:
            logged = logs[NAMES.index(name)][step][key]
            assert float(value) == pytest.approx(logged, rel=1e-5, nan_ok=True)


def test_the_mouse_on_a_ring_gets_the_spike(long):
    [(x, y)] = long.spots(LOSS, [(SPIKE, 9)])
    for offset in 0, 4:  # The first move also outlasts the scroll, which hides the tooltip.
        move = {"type": "mouseMoved", "x": x + offset, "y": y}
        long.browser.execute_cdp_cmd("Input.dispatchMouseEvent", move)
    assert long.texts("#tooltip :is(h4, em, b)")[:3] == [f"step {SPIKE}", "spike", "9"]


def test_a_zoom_to_50_steps_has_them_all_on_an_axis_that_fits(long, logs):
    steps = range(10_001, 10_051)
    long.zoom(steps[0], steps[-1])
    logged = [logs[0][step]["train/loss"] for step in steps]
    assert [step for step, _ in long.line(LOSS)] == list(steps)
    assert [value for _, value in long.line(LOSS)] == pytest.approx(logged, rel=1e-6)
    low, high = long.js("return plots[0].layout.yaxis.range")
    assert low < min(logged) < max(logged) < high < low + 0.15
    assert "10020" in long.texts(".xtick", LOSS)
    assert [rows[0][0] for rows in long.hover(LOSS, [(s, 2.15) for s in steps])] == list(steps)
    [rows] = long.hover(TOKENS, [(10_020, 1_234_567 * 10_020)])
    assert rows == [[10_020, NAMES[1], "12,370,361,340"]]


def test_gaps_and_a_collapse_are_visible(long):
    for chart, before, after in (LOSS, 15_999, 18_000), (TOKENS, 500, 19_501):
        steps = [step for step, _ in long.line(chart)]
        assert steps[steps.index(None) - 1 :][:3] == [before, None, after]
    spike, collapse, gap = long.hover(MAP, [(LAYER_SPIKE, 0), (5030, 2), (10_000, 3)])
    assert spike == [[LAYER_SPIKE, LAYERS[0], "25"]]
    assert 5000 <= collapse[0][0] < 5061 and collapse[0][2] == "0"
    assert gap[0][2] == "not logged"
    values, zeros = long.js(f"return plots[{MAP}].data.map(trace => trace.z)")
    assert [1 in row for row in zeros] == [False, False, True, False]
    assert values[3].count(None) > 0.9 * len(values[3])


def test_a_thinned_map_says_so_and_is_whole_around_a_finding(long, logs):
    assert "Thinned to" in long.texts(".legend", MAP)[0]
    assert "Thinned" not in long.texts(".legend", LOSS)[0]
    for first, may_lack in (3000, True), (SPIKE - 50, False):
        if may_lack:
            long.zoom(first, first + 100)
        else:
            long.click(f"button[data-step='{SPIKE}']")
        steps = range(first, first + 101)
        cells = [rows[0] for rows in long.hover(MAP, [(step, 1) for step in steps])]
        assert [step for step, *_ in cells] == list(steps)
        held = {step: float(value) for step, _, value in cells if value != "thinned out"}
        assert held and (len(held) < 101) == may_lack
        assert held == pytest.approx({s: logs[0][s][f"grad/l2/{LAYERS[1]}"] for s in held}, 1e-5)


def test_a_hidden_run_goes_everywhere(long):
    top = f"plots[{MAP}].data[0].zmax"
    assert 10 ** long.js(f"return {top}") == pytest.approx(200, rel=1e-3)
    long.click("input[data-run='1']")
    assert long.js(f"return {top}") == 25
    assert long.js("return form.to.value") == "20000"
    assert long.js("return document.querySelector('main').innerText").count(NAMES[1]) == 1
    assert not long.js(f"return plots[{OTHER_MAP}].offsetParent")
    assert [len(rows) for rows in long.hover(LOSS, [(1000, 3)])] == [1]
    long.click("input[data-run='1']")


def test_each_chart_explains_itself(long):
    titles = [long.texts(".xtitle, .ytitle", chart) for chart in (LOSS, MAP, TOKENS)]
    assert titles == [["step", "loss"], ["step", "layer"], ["step", "tokens"]]
    assert {*NAMES, "spike", "NaN or infinity"} <= {*long.texts(".legend span", LOSS)}
    assert {"colour: grad/l2, log scale", "exactly 0"} <= {*long.texts(".legend span", MAP)}
    assert "gap: not logged" in long.texts(".legend span", TOKENS)


def test_typed_steps_may_lie_beyond_those_in_view(long):
    long.zoom(100, 200)
    keys = webdriver.Keys
    field = long.browser.find_element(CSS, "[name=from]")
    field.send_keys(keys.CONTROL, "a", keys.NULL, "5000", keys.TAB)
    webdriver.ActionChains(long.browser).send_keys("5020", keys.ENTER).perform()
    long.wait("plots.every(plot => `${plot.layout.xaxis.range}` == '4999.5,5020.5')")


def test_a_drag_zooms_all_charts_and_the_log_button_one(long):
    long.spots(LOSS, [])
    area = long.browser.find_element(CSS, ".plot")
    drag = webdriver.ActionChains(long.browser, 20).click_and_hold(area).move_by_offset(60, 0)
    drag.move_by_offset(60, 0).release().perform()
    long.wait("plots.every(plot => plot.layout.xaxis.range[0] > 11000)")
    webdriver.ActionChains(long.browser, 20).pause(0.5).double_click(area).perform()
    long.wait("plots.every(plot => plot.layout.xaxis.range[0] < 1)")
    for kind in "log", "linear":
        long.click("figure button")
        long.wait(f"plots[0].layout.yaxis.type == '{kind}'")


def test_a_narrow_dark_window(long, long_page):
    long.emulate(420, "dark")
    long.browser.get(long_page.as_uri())
    long.js("zoomTo(100, 400)")  # While charts are still to be drawn.
    long.wait("plots.every(plot => plot.layout.xaxis.range[0] == 99.5)")
    assert long.js("return document.documentElement.scrollWidth <= innerWidth")
    assert long.texts(".ytick", MAP) == [f"…layers.{n}…{p}…" for n in (2, 10) for p in "qv"]
    [[(step, name, _)]] = long.hover(MAP, [(390, 1)])
    assert abs(step - 390) < 30 and name == LAYERS[1]
    box = long.js("return tooltip.getBoundingClientRect()")
    assert box["left"] >= 0 and box["right"] <= 420
    for part in "document.body", "plots[0].querySelector('svg')":
        colour = long.js(f"return getComputedStyle({part}).backgroundColor")
        assert max(map(int, colour[4:-1].split(","))) < 50
    long.emulate()


def test_names_stay_text_and_extreme_values_are_drawn(tab, stepwatch, write_log, tmp_path):
    name = "<b>&amp;%{x}<script>"
    key = "</script><i>key</i>"
    rows = [{"step": s, key: s, f"spike/{key}": 1, "a/b": s, f"a/b/{name}": s} for s in (1, 2, 3)]
    extremes = [0, 1], ["nan", "nan"], [5e-324, 1.7e308], [-1.7e308, 1.7e308]
    for index, values in enumerate(extremes):
        for row, value in zip(rows, values, strict=False):
            row |= {f"x/{index}": value, f"x/{index}/h.0": value}
    for row in rows:
        row["memory/fullest_rank"] = row["step"] % 2
    failure = {"format": 1, "error": key, "message": key, "details": {key: key}, "rows": rows}
    logs = write_log(f"{name}.jsonl", rows), write_log("other.jsonl", [{"step": 1, key: 1}])
    assert stepwatch("report", *logs, "--failure", write_log("failure.json", [failure])).code == 0
    tab.emulate()
    tab.open(tmp_path / "report.html")

    titles = tab.texts("h3")
    assert len(titles) == 12
    assert tab.texts("h1") == [f"{name}, other"]
    assert tab.texts(".failure :is(h2, .evidence, dt, dd)") == [key] * 4
    assert tab.texts(".ytick", 0) == [name]
    assert tab.hover(0, [(2, 0)]) == [[[2, name, "2"]]]
    assert tab.hover(titles.index(key), [(2, 2)]) == [[[2, name, "2"]]]
    assert tab.browser.find_elements(CSS, "body i:not(.mark)") == []
    ranks = titles.index("memory/fullest_rank")
    assert tab.js(f"return plots[{ranks}].data.map(trace => trace.mode)") == ["markers"]
