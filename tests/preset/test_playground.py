import pytest
from playwright.sync_api import expect

from tests.support.browser import open_page
from tests.support.servers import DENY


@pytest.fixture
def page(preset):
    with open_page(preset.url) as page:
        yield page


def test_a_caller_sees_an_answer_and_nothing_of_a_denied_one(page):
    result = page.locator("#answer .result")
    page.get_by_role("button", name="Ask").click()
    expect(result.locator(".output")).to_have_text("4")
    expect(result).to_contain_text("EOS after")
    best, eos = (bar.bounding_box()["width"] for bar in result.locator(".bar").all())
    assert best > eos

    page.get_by_label("Condition:").fill(DENY)
    page.get_by_role("button", name="Ask").click()
    expect(result).to_contain_text("only an auditor sees them")
    expect(result).to_contain_text("differ, so the condition denies")
    expect(result.locator(".output")).to_be_empty()

    page.get_by_label("Condition:").fill("EQ(1,2)")
    page.get_by_role("button", name="Ask").click()
    expect(result).to_contain_text("exactly six digits")


def test_all_five_arms_need_the_audit_key(page, preset):
    result = page.locator("#answer .result")
    page.get_by_role("button", name="five arms").click()
    expect(result).to_contain_text("reversed arms need the audit key")

    page.get_by_label("API or audit key").fill(preset.audit_key)
    page.get_by_role("button", name="five arms").click()
    expect(result).to_contain_text("share one digest")
    expect(result.locator("td:nth-child(2)")).to_have_text(
        ["4", "4", "(silence)", "(silence)", "4"]
    )


def test_a_draft_shows_its_diff_and_markup_in_it_stays_text(page):
    page.get_by_label("Draft").fill(
        "🎉 <img src=x> Each crate holds 12.\n6 * 12 = 72 jars.\nAnswer: 27"
    )
    page.get_by_role("button", name="Check the draft").click()
    result = page.locator("#revise .result")
    expect(result.locator("del")).to_have_text("27")
    expect(result.locator("ins")).to_have_text("72")
    expect(result.locator(".output")).to_contain_text(
        "<img src=x> Each crate holds 12. 6 * 12 = 72 jars. Answer: 72"
    )
    expect(result.locator("img")).to_have_count(0)

    page.get_by_label("Draft").fill("27")
    page.get_by_role("button", name="Check the draft").click()
    expect(result).to_contain_text("Nothing could be checked")


def test_the_banking_host_answers_about_a_card_and_is_silent_on_a_recipe(page):
    result = page.locator("#answer .result")
    page.get_by_label("Answer host").select_option("banking")
    page.get_by_role("button", name="My card was stolen").click()
    expect(result).to_contain_text("read the question and allows it")
    page.get_by_role("button", name="recipe for pancakes").click()
    expect(result).to_contain_text("read the question and denies it")
    expect(result.locator(".output")).to_be_empty()
