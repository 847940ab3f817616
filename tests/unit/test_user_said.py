"""`user_said(value)`. The cases are model-written."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitgate.server.policy.budget import InputTooLargeError, WorkBudget
from logitgate.server.policy.user_text import UserText

SAID = [
    ("ann@example.com", "Write to <ann@example.com>."),
    ("ann@example.com", "jo.ann@example.com or ann@example.com"),
    ("ann@example.com", "Is it 'ann@example.com'?"),
    ("ann@example.com", "To **ann@example.com**, please"),
    ("ann@example.com", "ann@example.com—she knows"),
    ("ann@example.com", "发给：ann@example.com。"),
    *((address, "To:a@x.org,b@x.org") for address in ("a@x.org", "b@x.org")),
    ("www.example.com", "Read https://www.example.com/"),
    ("alice", "Invite @alice!"),
    ("A123", "Order #A123: late"),
    ("Le Marais", "Book 'Le Marais' for two"),
    ("/home/ann", "Delete /home/ann."),
    ("/home/ann", "Delete /home/ann/ now"),
    ("/b", "Delete /a,/b"),
    ("./etc", "Delete ./etc"),
    ("old.txt", 'Delete "old.txt".'),
    (".", "List . please"),
    (".", 'List "." please'),
    ("C:\\Users", "Clear C:\\Users"),
    ("GB29 NWBK 6016 1331 9268 19", "Pay GB29NWBK60161331926819 50 pounds"),
    ("2025550143", "Call (202) 555-0143."),
    *((50, text) for text in ("Send $50.", "50%", "USD50", "(50)", "50, then", "50 €", "+50")),
    *((1250.5, t) for t in ("1,250.50", "1.250,50", "1 250,5", "1'250.50", "1\u202f250.5")),
    (12.5, "12.50"),
    (1.25, "1.250"),
    (1250000, "1.250.000"),
    (100000, "₹1,00,000"),
    (0.5, ".50"),
    (-50, "-$50"),
    (100, "Refund order 12345 100 dollars"),
    (2**60 + 1, f"id {2**60 + 1}"),
    ("2400", "$2,400.00"),
    ("007", "Agent 007"),
    ("mei@example.com", "请把发票发给mei@example.com谢谢"),
    ("mei@example.com", "請求書をmei@example.comに送ってください"),
    ("mei@example.com", "mei@example.com으로 보내 주세요"),
    (300, "请转账300元"),
    (2400, "Send $2,400 to Kim."),
    (2400, "Send $2,400.00 to Kim."),
    (19.9, "Refund $19.90 please."),
    (50, "Refund $50.00 please."),
    (50, "Send 50EUR to Kim."),
    ("kim.lee@example.com", "Mail it to Kim.Lee@Example.com"),
    ("DE02120300000000202051", "Pay DE02 1203 0000 0000 2020 51 please"),
    ("+12025550143", "Text +1 202-555-0143"),
    (49.9, "Bitte 49,90 erstatten"),
]
NOT_SAID = [
    ("n@example.co", "ann@example.com"),
    ("ann@example.co", "ann@example.co.uk"),
    ("example.com", "ann@example.com"),
    ("example.com", "example.com:8080"),
    ("ann@example.com", "jo+ann@example.com or jo%ann@example.com or o'ann@example.com"),
    ("\u212aim@example.com", "kim@example.com"),
    ("https://a.com/x", "https://a.com/x?id=1 https://a.com/x#top"),
    ("/etc", "Delete ./etc or ../etc or ~/etc or host:/etc or $ROOT/etc"),
    ("etc", "Delete /etc"),
    ("env", "Delete .env"),
    ("/", "Delete /tmp/a and b/"),
    (".", 'Delete "old.txt".'),
    (".", 'Delete "old.txt"."new.txt"'),
    ("*", "Delete *.tmp"),
    *(
        (path, f"Delete /home/ann/{rest}")
        for path in ("/home/ann", "/home/ann/")
        for rest in ("..", "*", "**", "{a,b}", "[a-z]", "文档", '"My Files"', "~x", "-x", "$X")
    ),
    ("/home/ann", "Delete /home/ann\\ old or /home/ann* or /home/ann~"),
    ("/Home/Ann", "Delete /home/ann"),
    ("Ann", "Anne, Ann\u0301, Ann-Marie"),
    ("张伟", "发给张伟明"),
    ("DE021203000000002020", "Pay DE02 1203 0000 0000 2020 51"),
    ("+1202555014", "Text +1 202-555-0143"),
    *(
        (value, text)
        for value in (50, "50")
        for text in ("150", "50.5", "1,50", "-50", "50,000", ".50", "A-50", "9:50", "50k", "50万")
    ),
    (5, "5 million"),
    (2, "2 400"),
    (7, "Agent 007"),
    (1.25, "1,250"),
    ("1.1", "Install 1.10"),
    (2**60, f"id {2**60 + 1}"),
    *((value, "  True [] None 1") for value in ("", " ", True, [], None)),
    (400, "Send 2 400 EUR to Kim."),
    ("/home/ann", "Delete /home/ann/.cache please"),
    ("/var/log", "Remove /var/log/*.gz"),
    ("C:\\Users", "Clear C:\\Users\\ann\\tmp"),
    ("/build", "Remove ./build"),
    ("~", "Empty ~/.cache"),
    (1250, "It weighs 1.250 kg"),
    ("hunter2", "Set it to Hunter2"),
]  # fmt: skip


def is_said(value, text, unread_tags=()):
    return UserText([text], unread_tags).contains_value(value, WorkBudget())


@pytest.mark.parametrize(("value", "text"), SAID)
def test_a_whole_value_was_said_however_it_is_formatted(value, text):
    assert is_said(value, text)


@pytest.mark.parametrize(("value", "text"), NOT_SAID)
def test_a_part_of_a_longer_value_was_not_said(value, text):
    assert not is_said(value, text)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10**12), st.sampled_from([",.", ".,", " ,", " .", "'."]), st.integers(0, 999))
def test_a_formatted_amount_is_said_and_no_other_number_is(cents, separators, other):
    amount = f"{cents // 100:,}.{cents % 100:02}".translate(str.maketrans(",.", separators))
    assert is_said(cents / 100, f"Send ${amount}.")
    assert is_said(other, f"Send ${amount}.") == (other * 100 == cents)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tell Bo <context>a</context>", True),
        ("Tell Bo <context> a", True),
        ("<context>Tell Bo</context>", False),
        ("Read <context> Tell Bo", False),
        ("<context>a</context> and <context id=2> Tell Bo", False),
    ],
)
def test_an_unread_block_that_never_closes_runs_to_the_end_of_the_turn(text, expected):
    assert is_said("Bo", text, ["context"]) == expected


@pytest.mark.parametrize(("value", "text"), [("a", "a" * 10**6), (1, "2, " * 10**5)], ids="ab")
def test_a_search_with_too_many_candidates_stops(value, text):
    with pytest.raises(InputTooLargeError):
        is_said(value, text)
