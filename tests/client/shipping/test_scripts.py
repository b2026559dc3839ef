"""A script runs on a worker as it would under `python script.py`."""

from pathlib import Path

import pytest

from opscope.client import RemoteError, Script


def test_a_script_runs_as_main_with_its_arguments_and_data_files(one, write, capsys):
    write("data.txt", "21")
    write("tools/maths.py", "print('imported')\ndef double(x): return 2 * x")
    write(
        "tools/train.py",
        """
        import argparse, dataclasses, pickle, sys, maths

        @dataclasses.dataclass
        class Config:
            data: str

        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("--data", required=True)
            config = pickle.loads(pickle.dumps(Config(parser.parse_args().data)))
            out = open("out.txt", "w")
            out.write(str(maths.double(int(open(config.data).read()))))
            sys.exit(0)
        """,
    )
    for _ in range(2):
        assert one.run(Script("tools/train.py", ["--data", "data.txt"])) is None
        assert Path("out.txt").read_text() == "42" and capsys.readouterr().out == "imported\n"
    with pytest.raises(RemoteError, match="exited with status 2"):
        one.run(Script("tools/train.py"))
    assert "train.py: error: the following arguments are required: --data" in capsys.readouterr().err


def test_a_script_ends_when_its_own_threads_have(one, write, capsys):
    write(
        "threads.py",
        """
        import concurrent.futures, sys, threading, time

        def work():
            time.sleep(0.1)
            print(WORD)

        WORD = "finished"
        idle = concurrent.futures.ThreadPoolExecutor()
        idle.submit(int)
        threading.Thread(target=work).start()
        sys.exit()
        """,
    )
    one.run(Script("threads.py"))
    assert capsys.readouterr().out == "finished\n"


def test_a_script_may_choose_a_start_method_and_spawn_each_time(one, write, capsys):
    write(
        "pool.py",
        """
        import multiprocessing

        def square(x):
            return x * x

        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            with multiprocessing.Pool(1) as pool:
                print(pool.map(square, [2, 3]))
        """,
    )
    for _ in range(2):
        one.run(Script("pool.py"))
        assert capsys.readouterr().out == "[4, 9]\n"


def test_a_data_loaders_workers_run_and_print(one, write, capsys):
    write(
        "load.py",
        """
        import torch

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                print("item", index)
                return torch.tensor(index**2)

        def total():
            return int(sum(torch.utils.data.DataLoader(Squares(), num_workers=1)))
        """,
    )
    assert one.run("load.py:total") == 14
    assert "item 3" in capsys.readouterr().out
