"""The pages in headless Chromium."""

import os

import pytest
from playwright.sync_api import expect

from refold import (
    Agent,
    File,
    Image,
    Message,
    ModelError,
    Prompt,
    Retry,
    Runtime,
    StateKey,
    Text,
    ToolContext,
    sender,
    tool,
)
from refold.events.display import safe
from refold.testing import Call, FunctionModel, Reply
from refold.viewer.page import TABS, standalone_page
from tests.api.viewer.browsing import CHROMIUM, chromium, viewing
from tests.api.viewer.shop import REQUEST, refund_run, support, support_agent

NAME = "\"'></title></svg></pre><img id=pwn src=/x>"
"""Short and printable, as an agent's name must be."""
TEXT = f"{NAME}</script><script>window.pwn=1</script>{{{{7*7}}}}\x1b[31m\x1b]0;t\x07\u202e\x9b"
LINK = "https://pictures.invalid/a.png?" + NAME
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium on PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """It notes what it asks for, and fails a test in which the browser complains."""
    page, complaints = browser.new_page(), []
    page.asked = []
    page.on("request", lambda request: page.asked.append(request.url))
    page.on("pageerror", complaints.append)
    page.on("console", lambda note: "Content Security" in note.text and complaints.append(note))
    yield page
    page.close()
    assert complaints == []


class Notes(StateKey[list[str], str]):
    KEY = NAME

    @classmethod
    def apply(cls, value, update):
        return [*value, update]


def hostile_runs(rt):
    """One run that has ended and one that waits, with the text wherever text can go."""

    @tool(description=TEXT, approval=True, effect="idempotent")
    def note(ctx: ToolContext, text: str) -> str:
        ctx.update(Notes, text)
        ctx.enqueue("mail", text)
        return ctx.ask(text, [text])

    def fail(request):
        raise ModelError(TEXT, code=NAME, passing=True)

    child = Agent(NAME + "2", FunctionModel(fail, TEXT), retry=Retry(attempts=1))
    calls = [Call("child", {"prompt": TEXT}, TEXT), Call(TEXT, TEXT), Call("note", {"text": TEXT})]
    agent = Agent(
        NAME,
        FunctionModel(fail, NAME),
        Prompt(TEXT, TEXT, TEXT),
        [note, child.as_tool(name="child")],
        fallbacks=[FunctionModel(lambda r: Reply(TEXT, [] if r.iteration else calls), TEXT)],
        retry=Retry(attempts=1),
        keys=[Notes],
        version=TEXT,
    )
    said = [Message("user", (Text(TEXT), Image(LINK), File(LINK, TEXT)))]
    runs = []
    for _ in range(2):
        result = rt.run(agent, said, thread=TEXT, account=TEXT)
        rt.approve(result.pending[0].id, by=TEXT)
        (question,) = rt.get(result.run_id).wait().pending
        if not runs:
            rt.answer(question.id, TEXT, by=TEXT)
            assert rt.get(result.run_id).wait().status == "completed"
        runs.append(result.run_id)
    return runs


def test_markup_and_escapes_stay_text_on_every_page_and_nothing_is_fetched(page, tmp_path):
    with Runtime(tmp_path / "log", senders=[sender("mail")(lambda message: None)]) as rt:
        ended, waiting = hostile_runs(rt)
        (file := tmp_path / "run.html").write_text(standalone_page(rt.log, waiting), "utf-8")
        with viewing(rt.log) as origin:
            page.set_viewport_size({"width": 375, "height": 700})
            pages = [f"run?id={ended}&tab={tab}" for tab in TABS]
            pages += ["", "pending", f"run?id={waiting}", f"compare?run={ended}&run={waiting}"]
            pages += [f"run?id={NAME}"]
            for address in [*(origin + each for each in pages), file.as_uri()]:
                page.goto(address)
                text = page.text_content("main")
                assert "<img id=pwn src=/x>" in text and safe(text) == text, address
                assert page.evaluate("window.pwn") is None
                assert page.locator("img, iframe, a[href*='//']").count() == 0
                assert page.evaluate("document.documentElement.scrollWidth") <= 375, address
    assert safe(TEXT) in text and LINK in text
    assert [url for url in page.asked if not url.startswith(origin)] == [file.as_uri()]


def test_the_list_and_a_run_update_live_and_keep_the_keyboards_place(page, rt):
    first = refund_run(rt)
    with viewing(rt.log) as origin:
        page.goto(origin)
        page.check(f"#choose-{first}")
        result = rt.run(support_agent(), REQUEST)
        expect(page.locator("#to-pending")).to_contain_text("approval of refund")
        expect(page.locator(f"#choose-{first}")).to_be_checked()
        expect(page.locator(f"#choose-{first}")).to_be_focused()
        expect(page.locator("#verdict")).to_contain_text("Log verified")

        page.press(f"#open-{result.run_id}", "Enter")
        expect(page.locator(".item")).to_contain_text(f"refold approve {result.pending[0].id}")
        rt.approve(result.pending[0].id, by="bo")
        expect(page.locator(".heading .badge")).to_have_text("completed")
        expect(page.locator(".graph .name")).to_have_text(
            [
                *("support", "Step 0", "lookup_order", "check_claim"),
                *("check_claim", "Step 0", "track_parcel", "Step 1", "completed"),
                *("Step 1, try 1", "Step 1", "refund", "Step 2", "completed"),
            ]
        )
        expect(page.locator(".timeline")).to_contain_text("approved by bo")
        page.locator(".graph a", has_text="Step 2").press("Enter")
        expect(page.locator(".message:target")).to_contain_text("I have refunded")
    expect(page.locator("#offline")).to_be_visible()


def test_the_slider_shows_the_same_keys_at_each_position_served_or_from_a_file(page, rt, tmp_path):
    run_id = refund_run(rt)
    (file := tmp_path / "run.html").write_text(standalone_page(rt.log, run_id), "utf-8")
    positions = sorted({entry.position for entry in rt.log.events(run_id)}, reverse=True)

    def slide(address):
        page.goto(address)
        for position in positions:
            expect(page.locator("#caption")).to_contain_text(f"After record {position}:")
            yield page.locator(".key:not([hidden]) :is(code, pre)").all_text_contents()
            page.press("#position", "ArrowLeft")

    with viewing(rt.log) as origin:
        served = list(slide(f"{origin}run?id={run_id}&tab=state"))
    assert served == list(slide(file.as_uri()))
    assert served[0][:2] == ["refunded_cents", "4200"] and "refunded_cents" not in served[-1]
    with viewing(rt.log, support.key_types) as origin:
        page.goto(f"{origin}run?id={run_id}&tab=state&record=1")
        assert page.text_content(".key pre") == "0"
