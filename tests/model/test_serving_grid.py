"""`python -m benchmarks.serving`, on a table written here."""

import pytest

from benchmarks.serving import calls, grid, modelling
from benchmarks.serving.__main__ import main
from benchmarks.serving.tuning_tables import read_tables
from codegen.errors import UserError
from codegen.simulator.code_object import Kernel

TABLE = """\
family,model,n,k,experts,top_k,hidden,intermediate,activations,tokens,aiter_us
gemm,tiny,32,256,,,,,mxfp4,4,8.0
moe,other,,,8,2,128,64,int8,4,9.0
"""


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVESMITH_TEST_DATA", str(tmp_path))
    (tmp_path / "serving_grid.csv").write_text(TABLE, encoding="utf-8-sig", newline="\r\n")
    return tmp_path / "serving_grid.csv"


def test_a_row_stands_beside_aiter_and_a_missing_format_is_listed(table, capsys):
    main([])
    lines = capsys.readouterr().out.splitlines()
    (row,) = (line for line in lines if line.startswith("gemm tiny"))
    tokens, ours, theirs, ratio, floor = map(float, row.split()[5:10])
    assert (tokens, theirs, floor) == (4, 8, 2.4) and ours > floor
    assert ratio == pytest.approx(ours / 8, abs=0.01)
    assert any(line.startswith("Not covered") and "moe other" in line for line in lines)


def test_aiters_tables_give_the_best_time_on_an_mi355x(tmp_path):
    folder = tmp_path / "aiter/configs/model_configs"
    with pytest.raises(UserError, match="takes a checkout"):
        read_tables(tmp_path)
    folder.mkdir(parents=True)
    times = {"gfx950,256": (7.5, 6.5, -1), "gfx942,256": (2,), "gfx950,80": (3,)}
    lines = [f"{chip},64,3072,1536,{us}" for chip, some in times.items() for us in some]
    text = "\n".join(["gfx,cu_num,M,N,K,us", *lines])
    (folder / "a8w8_blockscale_bpreshuffle_tuned_gemm_x.csv").write_text(text)
    rows = read_tables(tmp_path)
    (timed,) = (row for row in rows if row.aiter_us)
    assert (timed.tokens, timed.aiter_us) == (64, 6.5)
    assert str(timed.shape).endswith("n=3072 k=1536 fp8-x-fp8")
    assert all(calls.is_covered(row.shape) for row in rows)


def test_aiters_tables_give_the_grids_experts_a_long_prefill(table):
    folder = table.parent / "aiter/configs/model_configs"
    folder.mkdir(parents=True)
    text = "cu_num,token,expert,topk,model_dim,inter_dim,us\n256,16384,8,2,128,64,70"
    (folder / "other_tuned_fmoe.csv").write_text(text)
    rows = grid.read_grid(table)
    timed = [row for row in read_tables(table.parent, rows) if row.aiter_us]
    assert timed == [grid.Row(rows[1].shape, 16384, 70)]


def test_the_sweep_compares_a_count_with_the_next(table, capsys):
    main(["tiny", "--cliffs", "--tokens", "4"])
    out = capsys.readouterr().out
    assert "past 4 tokens of gemm tiny" in out and "other" not in out


def test_only_results_of_the_same_code_and_model_are_reused(table, monkeypatch):
    with modelling.modeller(grid.read_grid(table)[0].shape) as modeller:
        first = modeller.result(4)
        monkeypatch.setattr(modelling.Modeller, "estimate", None)
        assert modeller.result(4) == first
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(Kernel, "instructions", property(lambda _: ()))
            modeller.result(4)
        monkeypatch.setattr(modelling, "_model", lambda _: "another model")
        with pytest.raises(TypeError):
            modeller.result(4)


def test_the_floor_is_set_by_whichever_binds():
    assert calls.Call(print, 64_000_000, 4096**3 // 2, "mxfp4").floor() == (12.4, "memory")
    microseconds, bound = calls.Call(print, 64_000_000, 4096**3, "mxfp4").floor()
    assert bound == "matrix cores" and microseconds == pytest.approx(2.4 + 13.65, abs=0.01)


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (TABLE, ["n=128"], "matches 'n=128'"),  # Not hidden=128.
        (TABLE.replace("32,256", "32,"), [], "serving_grid.csv:2: k is ''"),
        (TABLE.replace("tokens", "m"), [], "has no column 'tokens'"),
        (TABLE.replace("32,256", "33,256"), [], "multiple of 16"),
    ],
)
def test_a_mistake_is_named(table, capsys, text, words, message):
    table.write_text(text)
    with pytest.raises(SystemExit):
        main(words)
    assert message in capsys.readouterr().err
