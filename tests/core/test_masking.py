import random
import string

import pytest

from gangflow.core import masking
from gangflow.core.masking import Masker

HEX = "0123456789abcdef0123456789abcdef01234567"
HF = "hf_" + "aB3dE5gH7jK9mN1pQ2sT4vW6xY8zA0bC1d"


def masked(words, **variables):
    masker = Masker(variables)
    record = {"command": masker.command(words, ["command"]), "masked": masker.masked}
    return record


@pytest.mark.parametrize(
    ("words", "expected", "hidden"),
    [
        (["--password", "-a b"], ["--password", "***"], ["-a b"]),
        (["--api-key=a b", "--lr", "1"], ["--api-key=***", "--lr", "1"], ["a b"]),
        (["--hfToken", "x", "--wandb_key", "y=z"], ["--hfToken", "***", "--wandb_key", "***"], ["x", "y=z"]),
        (["+db.password=x", "PGPASSWORD=y"], ["+db.password=***", "PGPASSWORD=***"], ["x", "y"]),
        (["--db", "postgres://me:p@ss@host/db"], ["--db", "postgres://me:***@host/db"], ["p@ss"]),
        (["https://h/data.tar?X-Sig=abc&e=1"], ["https://h/data.tar?***"], ["X-Sig=abc&e=1"]),
        ([HF, "--login", HEX], ["***", "--login", "***"], [HF, HEX]),
        (["--config", '{"lr": 1, "secret": "a b"}'], ["--config", '{"lr": 1, "secret": "***"}'], ["a b"]),
        (["--source-pass", "x", "--pw", "1234"], ["--source-pass", "***", "--pw", "***"], ["x", "1234"]),
        (["--key", "/aB3+x/9", "key=${oc.env:K,x}"], ["--key", "***", "key=***"], ["/aB3+x/9", "${oc.env:K,x}"]),
        (["-H", "Authorization: Bearer abc"], ["-H", "Authorization: Bearer ***"], ["abc"]),
        (
            ["sh", "-c", f"TOKEN=x wandb login {HEX}; python t.py --password 'a b' --key $KEY ***"],
            ["sh", "-c", "TOKEN=*** wandb login ***; python t.py --password '***' --key $KEY ***"],
            ["x", HEX, "a b"],
        ),
    ],
)
def test_what_may_be_a_credential_is_masked_and_can_be_put_back(words, expected, hidden):
    record = masked(words)
    assert record["command"] == expected
    answers = iter(hidden)
    assert masking.filled(record, lambda place: next(answers)) == {"command": words, "masked": []}


@pytest.mark.parametrize(
    "words",
    [
        ["--max-tokens", "512", "--eos_token", "</s>", "--tokenizer", "gpt2", "--label-key", "y"],
        ["--password-file", "login.txt", "--use-auth-token", "--lr", "1", "--use_token=true"],
        ["--revision", HEX, f"--commit={HEX}", f"/cache/snapshots/{HEX}/model.bin", f"image=reg.io/train:{HEX}"],
        ["meta-llama/Meta-Llama-3-70B-Instruct", "Wav2Vec2ForSequenceClassification", "1798202004243840"],
        ["--ntoken", "33278", "--d_key", "64", "--num-pass", "2", "--sig", "0.1", "--secret-dim", "1024"],
        ["--checkpoint_key", "teacher", "--initializer_token", "toy", "--my-token", "<cat>"],
        ["wandb.key=${oc.env:WANDB_KEY}", "db.password=${vault.db}", "https://host/a.bin?download=true"],
        ["--ssh-key", "~/.ssh/id_rsa", "--credentials", "/etc/gcp.json", "--tls-key=./server.key"],
        ["MobileNetV3LargeFPN320", "DeepLabV3PlusResNet101", "outputs/Llama3Lora8bR16A32/ckpt"],
        ['kubernetes:tolerations=[{"key": "gpu"}],secrets=login'],
        ["s3://bucket/data", "ssh://git@github.com/team/repo", "task-specific-fine-tuning-of-models", "***"],
    ],
)
def test_ordinary_arguments_stay(words):
    assert masked(words) == {"command": words, "masked": []}


def test_nearly_every_random_key_is_masked_whatever_its_option():
    generator = random.Random(0)
    keys = ["".join(generator.choices(string.ascii_letters + string.digits, k=40)) for _ in range(200)]
    assert sum(masked(["--x", key])["command"][1] == "***" for key in keys) >= 196


def test_the_value_of_a_secret_variable_is_masked_wherever_it_stands():
    inherited = {"MY_TOKEN": "inherited", "PWD": "/home/somebody", "LANG": "en_US.UTF-8"}
    variables = masking.secret_values({"S": "open"}, {"SEED": "1", "E": "sesame street"}, inherited)
    record = masked(["--a=x-open", "sesame street", "inherited", "1", "/home/somebody", "en_US.UTF-8"], **variables)
    assert record["command"] == ["--a=x-***", "***", "***", "1", "/home/somebody", "en_US.UTF-8"]
    assert [place["variable"] for place in record["masked"]] == ["S", "E", "MY_TOKEN"]


def test_a_manifest_keeps_all_but_its_credentials():
    def container(password, token):
        reference = {"name": "API_KEY", "valueFrom": {"secretKeyRef": {"name": "login", "key": "key"}}}
        variables = [{"name": "DB_PASS", "value": password}, {"name": "LR", "value": "0.1"}, reference]
        return {"image": f"reg.io/train:{HEX}", "args": ["--token", token, "--key", "$(API_KEY)"], "env": variables}

    assert Masker({}).tree(container("a", "b"), ["manifest"], "") == container("***", "***")
