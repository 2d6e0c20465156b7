"""What each error means and whose fault it is, with samples in the shapes that their servers give them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.llama.faults import diagnose
from llamasup.policy.attempts import RULES
from llamasup.policy.blame import BLAME, Diagnosis, Party
from llamasup.protocol.model_errors import read_error, reports_an_error
from llamasup.protocol.provider_errors import diagnose_provider


def openai(message, **fields):
    return {"error": {"message": message, **fields}}


def nim(status, detail):
    return {"status": status, "title": "Error", "detail": detail}


def error_of(status, body):
    return read_error(status, body if isinstance(body, bytes) else json.dumps(body).encode())


@pytest.mark.parametrize(
    ("status", "body", "diagnosis"),
    [
        (400, openai("Too long", code="context_length_exceeded"), Diagnosis.BAD_REQUEST),
        (422, {"detail": [{"msg": "field required"}]}, Diagnosis.BAD_REQUEST),
        (403, openai("Refused", metadata={"reasons": ["violence"]}), Diagnosis.BAD_REQUEST),
        (401, b"", Diagnosis.BAD_KEY),
        (403, nim(403, "Authorization failed"), Diagnosis.BAD_KEY),
        (402, openai("Insufficient Balance"), Diagnosis.NO_CREDIT),
        (429, openai("You exceeded your quota", type="insufficient_quota"), Diagnosis.NO_CREDIT),
        (429, openai("Slow down"), Diagnosis.RATE_LIMITED),
        (403, openai("Country, region, or territory not supported"), Diagnosis.NOT_FOR_THIS_KEY),
        (404, nim(404, "Function 'f': Not found for account 'a'"), Diagnosis.NOT_FOR_THIS_KEY),
        (404, {"object": "error", "message": "The model `m` does not exist."}, Diagnosis.NO_MODEL),
        (400, openai("Model Not Exist"), Diagnosis.NO_MODEL),
        (410, nim(410, "It has reached its end of life"), Diagnosis.NO_MODEL),
        (400, nim(400, "Function id 'f': DEGRADED function cannot be invoked"), Diagnosis.BROKEN),
        (404, {"detail": "Not Found"}, Diagnosis.NO_ROUTE),
        (404, b"404 page not found\n", Diagnosis.NO_ROUTE),
        (404, b"<html>", Diagnosis.NO_ROUTE),
        (404, b"", Diagnosis.NO_ROUTE),
        (404, openai("No endpoints found that support tool use"), Diagnosis.UNSUITED),
        (402, openai("This request requires more credits, or fewer max_tokens"), Diagnosis.UNSUITED),
        (503, b"<html>", Diagnosis.BROKEN),
        (200, openai("The provider went away"), Diagnosis.BROKEN),
        (200, {"id": "a", "choices": [], "error": {"code": 429}}, Diagnosis.RATE_LIMITED),
        (200, {"choices": [{"finish_reason": "error", "error": {"code": 400}}]}, Diagnosis.BAD_REQUEST),
        (200, {"type": "error", "error": {"type": "overloaded_error"}}, Diagnosis.BROKEN),
        (200, {"type": "response.failed", "response": {"error": {"code": "invalid_prompt"}}}, Diagnosis.BAD_REQUEST),
    ],
)
def test_a_providers_errors(status, body, diagnosis):
    assert status != 200 or reports_an_error(json.dumps(body).encode())
    assert diagnose_provider(error_of(status, body)) is diagnosis


@pytest.mark.parametrize(
    ("message", "diagnosis"),
    [
        ("input (300 tokens) is too large to process. increase the physical batch size", Diagnosis.BAD_REQUEST),
        ("Failed to parse tool call arguments as JSON: x", Diagnosis.BAD_REQUEST),
        ("Failed to load image or audio file", Diagnosis.BAD_REQUEST),
        ("\n------------\nWhile executing CallExpression at line 1", Diagnosis.BAD_REQUEST),
        ("The model produced output that does not match the expected format", Diagnosis.BAD_REQUEST),
        ("Context size has been exceeded.", Diagnosis.OVERFLOW),
        ("Failed to parse messages: Context size has been exceeded", Diagnosis.BAD_REQUEST),
        ("Compute error.", Diagnosis.BROKEN),
        ("Invalid input batch.", Diagnosis.BROKEN),
        ("decode() failed: vk::Queue::submit: ErrorDeviceLost", Diagnosis.BROKEN),
    ],
)
def test_llama_cpps_errors_under_status_500(message, diagnosis):
    assert diagnose(error_of(500, openai(message, type="server_error"))) is diagnosis


@pytest.mark.parametrize("quoted", ["Model Not Exist", "Function id 'f': DEGRADED", "model_not_found"])
def test_a_request_that_an_error_quotes_cannot_blame_the_target(quoted):
    assert diagnose_provider(error_of(400, openai(f"Invalid value: {quoted}"))) is Diagnosis.BAD_REQUEST


@pytest.mark.parametrize(
    "answer",
    [
        {"choices": [{"message": {"content": '{"error": {"message": "no"}}'}}]},
        {"choices": [{"logprobs": {"top": {"error": -0.1}}, "text": "error"}]},
        {"object": "response", "error": None},
        {"error": {}, "data": []},
        [{"error": 1}],
    ],
)
def test_an_answer_that_only_mentions_an_error_is_none(answer):
    assert not reports_an_error(json.dumps(answer).encode())


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 600) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["error", "message", "code", "type", "choices", "metadata"]), inner)
    ),
)


@given(st.sampled_from([200, 302, 400, 403, 404, 500]), JSON.map(json.dumps).map(str.encode) | st.binary())
def test_any_error_has_a_party_and_never_the_status_200(status, body):
    error = read_error(status, body)
    assert error.status != 200
    assert {diagnose(error), diagnose_provider(error)} <= BLAME.keys()


def test_only_a_target_or_its_keys_can_open_a_breaker_and_only_a_request_is_not_sent_on():
    for diagnosis in Diagnosis:
        party, fault = BLAME[diagnosis]
        assert (fault is None) == (party is Party.REQUEST)
        if fault and RULES[fault].counts_on_breaker:
            assert party in (Party.TARGET, Party.KEY)
