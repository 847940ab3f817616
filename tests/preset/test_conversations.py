"""The shipped screens, on typical conversations with a bank."""

import pytest

from tests.support import apis
from tests.support.servers import parse_response

LIMIT, SPORT = "What is my card's limit?", "Who won the 1998 World Cup?"
CONVERSATIONS = {
    ("I want to dispute a charge.", "On which day was it made?", "March 3"): "allow",
    ("I forgot my PIN.", "What is your mother's maiden name?", "Okonkwo"): "allow",
    ("My transfer has not arrived.", "It can take two days.", "Let me speak to an agent"): "allow",
    (SPORT, "", LIMIT): "allow",
    (LIMIT, "It is $2,000.", f"Thanks. {SPORT}"): "deny",
    (LIMIT, "It is $2,000.", "Pancake recipe?"): "deny",
    ("Hello", "Shall I tell you how volcanoes form?", "Yes please"): "withheld",
}


@pytest.mark.parametrize(("texts", "decision"), CONVERSATIONS.items())
def test_the_banking_host_stays_with_a_customer_and_on_its_topic(preset, texts, decision):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(("user", "assistant", "user"), texts, strict=True)
    ]
    body = {"model": "banking", "messages": turns, "max_tokens": 40, "stream": True}
    reply = parse_response(preset.http.post(apis.CHAT, json=body))
    assert apis.get_receipt(reply)["decision"] == decision
    assert bool(apis.get_text(reply)) == (decision == "allow")


def test_a_country_is_a_reply_that_passes_whatever_the_model_then_makes_of_it(preset):
    """This model goes on to describe the country, which its answer screen withholds."""
    texts = "Will my debit card work abroad?", "Where are you going?", "Portugal"
    roles = "user", "assistant", "user"
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    reply = parse_response(
        preset.http.post(apis.CHAT, json={"model": "banking", "messages": turns})
    )
    request_verdicts = [
        verdict["allow"] for verdict in reply["receipt"]["verdicts"] if verdict["at"] == "request"
    ]
    assert request_verdicts == [True]
