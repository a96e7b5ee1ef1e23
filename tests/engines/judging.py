"""What the tests share, to judge the calls that an engine's script recorded."""

from codegen.harness.accuracy import relative_l2

LAYER = "model.layers.0."


def calls(result, kind):
    found = [call for call in result["calls"] if call["kind"] == kind]
    assert found
    return found


def check(call, expected, limit=3e-3):
    error = relative_l2(call["out"], expected)
    print(f"{call['kind']}: relative error {error:.4f}")
    assert error < limit
