"""The real model in worker processes, with the two legs done by hand."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace

import openai
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from pdrouter.worker.checkpoint import fetch
from tests.support.forked import Forked
from tests.support.processes import MODEL
from tests.worker.support import Worker, text_of, through_proxy, uncached, workers, zeroed

pytestmark = [
    pytest.mark.timeout(900),  # The first test also waits for the model to load.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),  # client.completions
]

TRANSPORT = "ucx" if find_spec("nixl_cu12") else "tcp"
FP8_BYTES_PER_TOKEN = 30 * 2 * 3 * 64
NEW_TOKENS = 4
GREEDY = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "return_token_ids": True}
EIGHT_TOKENS = {"max_tokens": 8}
# Differences in one log-probability, in nats.
FLOAT32_TOLERANCE = 1e-3
FP8_TOLERANCE = 1.0
FP8_MEAN_TOLERANCE = 0.1

LEDGER = "".join(f"On day {day} the keeper counted {day * 7 % 31} ships. " for day in range(300))
LENGTHS = [1, 2, 15, 16, 17, 32, 33, 530]  # Around blocks of 16, and two prefill chunks.
TEXTS = [
    "def fibonacci(n):\n    ",
    "1, 1, 2, 3, 5, 8,",
    "東京は日本の首都です。大阪は",
    "Москва — столица России. Париж —",
    "مرحبا بالعالم، كيف حالك",
    "🙂🙂🙂 🚀",
    "  \n\t ",
]
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "user", "content": "Γράψε μια λέξη."}],
    [{"role": "user", "content": ""}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}],
    [
        {"role": "user", "content": "My code is 4711."},
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": "What is my code?"},
    ],
]
PROMPTS = [*LENGTHS, *TEXTS, *CHATS]


@pytest.fixture(scope="module")
def fleet():
    fetch(MODEL)
    flags = {
        "prefill": ("--role", "prefill", "--transport", TRANSPORT),
        "decode": ("--role", "decode"),
        "prefill32": ("--kv-dtype", "float32", "--kv-layout", "NHD", "--transport", TRANSPORT),
        "decode32": ("--kv-dtype", "float32", "--kv-layout", "NHD", "--transport", TRANSPORT),
        "tcp": ("--transport", "tcp"),
    }
    common = "--device", "cpu", "--threads", 1, "--kv-blocks", 256
    with (
        workers(*((*common, *own) for own in flags.values()), popen=Forked) as forks,
        Worker(*common, "--transport", "tcp", "--threads", 2) as apart,  # It is no fork.
    ):
        yield SimpleNamespace(two_threads=apart, **dict(zip(flags, forks, strict=True)))
        for worker in (apart, *forks):
            worker.wait_idle()
            assert "Traceback" not in worker.log


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(fetch(MODEL))


@pytest.fixture(scope="module")
def reference():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(fetch(MODEL), dtype=torch.float32)
    yield model
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def client(fleet):
    with openai.OpenAI(base_url=f"{fleet.decode.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def body_and_tokens(prompt, tokenizer):
    if isinstance(prompt, list):
        text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        return GREEDY | {"messages": prompt, "logprobs": True}, tokenizer.encode(text)
    tokens = tokenizer.encode(prompt if isinstance(prompt, str) else LEDGER)
    if isinstance(prompt, int):
        prompt = tokens = tokens[:prompt]
    return GREEDY | {"prompt": prompt, "logprobs": 0}, tokens


def tokens_and_logprobs(reply):
    (choice,) = reply["choices"]
    logprobs = choice["logprobs"]
    values = logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs["content"]]
    return choice["token_ids"], values


def logprobs_of(reference, tokens, answer):
    """transformers' own distribution before each token of the answer."""
    with torch.inference_mode():
        output = reference(torch.tensor([tokens + answer[:-1]]), logits_to_keep=len(answer))
    return output.logits[0].log_softmax(1)


def split(prefill, decode, body):
    """The reply, after checking that decode computed only the last token of the prompt."""
    computed = decode.prompt_tokens("local_compute")
    reply = decode.answer(prefill.prefill(uncached(body)))
    assert decode.prompt_tokens("local_compute") == computed + 1
    return reply


@pytest.mark.parametrize("prompt", PROMPTS, ids=range(len(PROMPTS)))
def test_split_equals_whole_with_fp8(fleet, tokenizer, prompt):
    body, tokens = body_and_tokens(prompt, tokenizer)
    whole = fleet.prefill.answer(uncached(body))
    assert whole["usage"]["prompt_tokens"] == len(tokens)
    # The arithmetic is the same, so even the log-probabilities are equal.
    assert split(fleet.prefill, fleet.decode, body)["choices"] == whole["choices"]


@pytest.mark.parametrize("prompt", PROMPTS, ids=range(len(PROMPTS)))
def test_split_equals_transformers_with_float32(fleet, tokenizer, reference, prompt):
    body, tokens = body_and_tokens(prompt, tokenizer)
    reply = split(fleet.prefill32, fleet.decode32, body)
    answer, logprobs = tokens_and_logprobs(reply)
    best, wanted = logprobs_of(reference, tokens, answer).max(dim=1)
    assert (len(answer), answer) == (NEW_TOKENS, wanted.tolist())
    assert text_of(reply) == tokenizer.decode(answer, skip_special_tokens=True)
    assert logprobs == pytest.approx(best.tolist(), abs=FLOAT32_TOLERANCE)


def test_batched_fp8_stays_close_to_float32(fleet, tokenizer, reference):
    cases = [body_and_tokens(prompt, tokenizer) for prompt in TEXTS + CHATS]

    def both_legs(case):
        return fleet.decode.answer(fleet.prefill.prefill(uncached(case[0] | EIGHT_TOKENS)))

    with ThreadPoolExecutor(len(cases)) as threads:
        replies = list(threads.map(both_legs, cases))
    errors = []
    for (_, tokens), reply in zip(cases, replies, strict=True):
        answer, logprobs = tokens_and_logprobs(reply)
        wanted = logprobs_of(reference, tokens, answer)[range(len(answer)), answer]
        errors += (wanted - torch.tensor(logprobs)).abs().tolist()
    assert max(errors) < FP8_TOLERANCE
    assert sum(errors) / len(errors) < FP8_MEAN_TOLERANCE


def test_metrics_show_the_transfer(fleet, tokenizer):
    body, _ = body_and_tokens(64, tokenizer)

    def counts(prefill):
        return torch.tensor(
            [
                fleet.decode.metric("vllm:nixl_bytes_transferred_sum"),
                prefill.prompt_tokens("local_compute"),
                fleet.decode.prompt_tokens("external_kv_transfer"),
            ],
            dtype=torch.int64,
        )

    for prefill, bytes_per_value in ((fleet.prefill, 1), (fleet.prefill32, 4)):
        before = counts(prefill)
        split(prefill, fleet.decode, body)
        moved = 64 * FP8_BYTES_PER_TOKEN * bytes_per_value
        assert (counts(prefill) - before).tolist() == [moved, 64, 63]
    assert fleet.decode.metric("kvtransfer_bytes_total", transport=TRANSPORT) >= moved
    assert fleet.decode.metric("kvtransfer_transport_info", transport=TRANSPORT) == 1
    assert f"comes over {TRANSPORT}, lane" in fleet.decode.log


def test_decode_uses_the_blocks_that_it_is_sent(fleet):
    body = GREEDY | EIGHT_TOKENS | {"messages": CHATS[0]}
    answers = {}
    for tamper in (bytes, zeroed):
        with through_proxy(fleet.tcp.prefill(uncached(body)), tamper, hidden=True) as proxied:
            answers[tamper] = text_of(fleet.decode.answer(proxied))
    assert "Paris" in answers[bytes]
    assert "Paris" not in answers[zeroed]


def test_kv_of_another_dtype_and_layout_keeps_its_meaning(fleet):
    body = GREEDY | EIGHT_TOKENS | {"messages": CHATS[0]}
    assert "Paris" in text_of(split(fleet.prefill32, fleet.decode, body))


def test_scales_do_not_depend_on_the_thread_count(fleet):
    def labels(worker):
        families = text_string_to_metric_families(worker.http.get("/metrics").text)
        return next(f.samples[0].labels for f in families if f.name == "kvtransfer_format_info")

    assert labels(fleet.two_threads) == labels(fleet.decode)
    assert labels(fleet.tcp)["scales_digest"] != labels(fleet.prefill32)["scales_digest"]


def test_cached_and_continued_answers_equal_the_first(fleet):
    body = uncached({"messages": CHATS[0], "temperature": 0, "max_tokens": 10})
    first, second = fleet.decode32.answer(body), fleet.decode32.answer(body)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    assert text_of(second) == text_of(first)
    sent = "The capital of"
    rest = fleet.decode32.answer(
        body
        | {"messages": [*CHATS[0], {"role": "assistant", "content": sent}], "max_tokens": 7}
        | {"continue_final_message": True, "add_generation_prompt": False}
    )
    assert sent + text_of(rest) == text_of(first)


def ask(client, **options):
    options = {"messages": CHATS[0], "max_tokens": 8, "temperature": 0} | options
    return client.chat.completions.create(model=MODEL, **options)


def test_the_openai_client_streams_an_answer_up_to_its_end_token(client):
    chunks = list(ask(client, messages=CHATS[3], max_tokens=None, stream=True))
    assert chunks[-1].choices[0].finish_reason == "stop"
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert text.strip()
    assert "<|" not in text


def test_seeds_repeat_and_choices_differ(client):
    def texts(**options):
        reply = client.completions.create(model=MODEL, prompt="Once", max_tokens=8, **options)
        return [choice.text for choice in reply.choices]

    assert texts(seed=7) == texts(seed=7) != texts(seed=-7)
    assert len(set(texts(seed=7, n=3))) == 3


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"stop": ["nce is"]}, "The capital of Fra"),
        ({"temperature": 2, "top_p": 1e-6, "max_tokens": 3}, "The capital of"),
        ({"temperature": 2, "extra_body": {"top_k": 1}, "max_tokens": 3}, "The capital of"),
        ({"logit_bias": {"2": 100}}, ""),
        ({"logit_bias": {"2": 100}, "extra_body": {"min_tokens": 2}}, "The capital"),
    ],
)
def test_sampling_options(client, options, text):
    assert ask(client, **options).choices[0].message.content == text


def test_logprobs(client):
    (choice,) = ask(client, max_tokens=3, logprobs=True, top_logprobs=4).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    for entry in choice.logprobs.content:
        values = [other.logprob for other in entry.top_logprobs]
        assert values == sorted(values, reverse=True)
        assert (len(values), values[0]) == (4, entry.logprob)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [49152]},
        {"messages": CHATS[0], "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    ],
)
def test_bad_input(fleet, body):
    assert fleet.decode.post(body).status_code == 400
