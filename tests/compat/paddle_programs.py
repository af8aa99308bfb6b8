"""Whole programs on the Paddle front, each in a process of its own, with Paddle's default flags."""

import textwrap

import emberstore as es
from tests.compat.support import check_whole_program, manual, run_script


def test_a_dynamic_program_trains_saves_and_predicts_in_a_new_process(tmp_path):
    check_whole_program("paddle_clicks.py", tmp_path)


def test_a_static_program_does_too(tmp_path):
    check_whole_program("paddle_clicks.py", tmp_path, "--static", FLAGS_enable_pir_api="0")


def test_the_manual_runs(tmp_path):
    run_script("-c", manual("From Paddle")["python"], cwd=tmp_path)
    with es.Store(tmp_path / "runs/tables", read_only=True) as store:
        assert store["items"].updates == 10


def test_with_nothing_set(tmp_path):
    code = """
        import paddle, pytest
        from emberstore.compat.paddle import configure, sparse_embedding

        def model(ids):
            return sparse_embedding(ids, [10, 4], param_attr="t").sum() * 2

        ids = paddle.to_tensor([1])
        with pytest.warns(UserWarning, match="scratch store"):
            before = model(ids)
        before.backward()
        assert model(ids).item() == pytest.approx(before.item() - 8 * 0.05, abs=1e-5)

        paddle.jit.to_static(model, full_graph=False)(ids).backward()
        assert configure()["t"].updates == 2
        with pytest.raises(RuntimeError, match="full_graph=False"):
            paddle.jit.to_static(model, full_graph=True)(ids)

        paddle.enable_static()
        with pytest.raises(RuntimeError, match="FLAGS_enable_pir_api=0"):
            model(paddle.static.data("ids", [1], "int64"))
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(code))
    run_script(tmp_path / "program.py", cwd=tmp_path)
