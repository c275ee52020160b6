"""`zoo bench` runs and compares like with like. No test judges a time."""

from zoo.bench.timing import interleaved


def test_the_peer_gets_the_same_weights_and_gives_the_same_answers(cli, checkpoint):
    result = cli(
        "bench",
        "--base",
        checkpoint("llama"),
        "--rounds",
        1,
        "--precision",
        "fp32",
        "--device",
        "cpu",
        "--json",
    ).json
    assert list(result["inference"]) == ["short", "long", "many questions", "stream"]
    assert result["inference"]["long"]["tokens"] > 1400
    for own in result["inference"].values():
        assert own["ms"].keys() == {"zoo", "zoo, compact", "peer"}
        assert own["largest_difference"] < 1e-3


def test_a_model_that_the_peer_cannot_run_is_timed_alone(cli, checkpoint):
    assert (
        "The peer was not timed"
        in cli("bench", "--base", checkpoint("llama"), "--layers", 1, "--rounds", 1).out
    )


def test_jobs_take_turns_going_first():
    calls = []
    seconds = interleaved(
        {name: lambda value, name=name: calls.append(f"{name}{value}") for name in "ab"}, [1, 2]
    )
    assert (calls, len(seconds["a"])) == (["a1", "b1", "a1", "b1", "b2", "a2"], 2)
