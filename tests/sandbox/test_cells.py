"""Ordinary use: results, state, values and host calls."""

import asyncio
import math

import numpy as np
import pytest
from PIL import Image

from openvlharness.base.errors import InputError, ToolError, UnavailableError
from openvlharness.sandbox.kernel import CellError
from openvlharness.sandbox.process import SandboxLimits


async def test_numpy_computes_and_state_persists(kernel):
    code = "import numpy as np\nx = np.linalg.solve(a, [2, 9])\nn = 1\n_hidden = 2\nprint(x)"
    result = await kernel.run(code, {"a": np.diag([2.0, 3.0])})
    assert (result.output, result.error, result.restarted) == ("[1. 3.]\n", None, False)
    assert result.variables == {"x": "array([1., 3.])", "n": "1"}
    result = await kernel.run("n = 1\nbig = np.zeros((50, 60))\nprint(x.sum())")
    assert result.output == "4.0\n"
    assert result.variables == {"n": "1", "big": "array(shape=(50, 60), dtype=float64)"}


async def test_everyday_python_works_confined(kernel, cell_output):
    code = """
        import asyncio, dataclasses, decimal, hashlib, mimetypes, os, shutil, tempfile, uuid
        from concurrent.futures import ThreadPoolExecutor
        from PIL import Image, ImageDraw, ImageFont

        @dataclasses.dataclass
        class Box:
            width: "int"

        image = Image.new("RGB", (40, 30))
        ImageDraw.Draw(image).text((1, 1), "hi", font=ImageFont.load_default(12))
        os.makedirs("a/b")
        image.save("a/b/x.webp")
        shutil.copyfile("a/b/x.webp", "y.webp")
        shutil.rmtree("a")
        with tempfile.TemporaryFile() as file, ThreadPoolExecutor(4) as pool:
            file.write(uuid.uuid4().bytes)
            print(sum(pool.map(abs, range(5))), asyncio.run(asyncio.sleep(0, Box(2))))
        print(Image.open("y.webp").size, mimetypes.guess_type("a.png")[0], os.listdir())
    """
    assert await cell_output(kernel, code) == "10 Box(width=2)\n(40, 30) image/png ['y.webp']"


@pytest.mark.parametrize(
    ("code", "message", "line"),
    [
        ("def f():\n    return 1 / 0\nf()", "ZeroDivisionError: division by zero", 2),
        ("x = 1\ny = (", "SyntaxError: '(' was never closed", 2),
        ("import fractions\nfractions.Fraction(1, 0)", "ZeroDivisionError: Fraction(1, 0)", 2),
        ("exit(3)", "SystemExit: 3", 1),
        ("input()", "EOFError: EOF when reading a line", 1),
        ("raise KeyboardInterrupt", "KeyboardInterrupt", 1),
        ("raise ValueError('\\ud800')", "ValueError: ?", 1),
        ("def f(): f()\nf()", "RecursionError: maximum recursion depth exceeded", 1),
    ],
)
async def test_an_error_has_its_message_and_line(kernel, code, message, line):
    result = await kernel.run(code)
    assert (result.error, result.restarted) == (CellError("exception", message, line), False)


@pytest.mark.parametrize("leave", ["exit()", "quit()", "import sys; sys.exit(0)"])
async def test_exit_ends_the_cell_quietly(kernel, cell_output, leave):
    assert await cell_output(kernel, f"x = 5; print('a')\n{leave}\nprint('b')") == "a"
    assert await cell_output(kernel, "print(x)") == "5"


async def test_output_is_in_order_and_survives_a_cell_that_closes_it(kernel, cell_output):
    code = "import os, sys\nprint('é'); print('b', file=sys.stderr); os.write(1, b'c\\xff')\n1 / 0"
    assert (await kernel.run(code)).output == "é\nb\nc\ufffd"
    await cell_output(kernel, "sys.stdout.close(); os.close(1); os.close(2)")
    assert await cell_output(kernel, "print('back')") == "back"


@pytest.mark.parametrize(
    ("length", "expected"),
    [(11, "abcdefghijk"), (12, "abcde\n[... 1 characters left out ...]\nghijkl")],
)
async def test_long_output_keeps_head_and_tail(sandbox, cell_output, length, expected):
    async with sandbox.open(SandboxLimits(output_chars=11)) as kernel:
        assert (
            await cell_output(kernel, "print(text, end='')", text="abcdefghijkl"[:length])
            == expected
        )


async def test_variable_reports_are_limited_in_number_and_length(kernel):
    code = "class Bad:\n    __repr__ = None\nbad, huge, text = Bad(), 10**9999, 'x' * 10**6\n"
    result = await kernel.run(code + "globals().update({f'v{i}': i for i in range(99)})")
    assert result.error is None
    assert len(result.variables) == 64
    assert {"bad", "huge", "text"} <= set(result.variables)
    assert max(map(len, result.variables.values())) <= 200


async def test_values_round_trip_between_host_and_kernel(sandbox, cell_output):
    plain = [None, True, 2**80, -math.inf, "é\0", b"\xff", b"", (1, [2]), {3: {"k": ()}, (1,): 2}]
    arrays = [
        np.arange(600_000, dtype=">i4").reshape(600, -1)[::2].T,
        np.array([[True, False]]),
        np.array(math.nan),
        np.zeros((0, 3), np.float16),
        *(np.float64(0.1), np.uint8(7), np.bool_(True), np.complex64(1j)),
    ]
    noise = Image.effect_noise((13, 7), 60)
    images = [noise.convert(mode) for mode in ("1", "L", "RGB", "RGBA", "F", "I;16")]
    images.append(noise.convert("RGB").quantize(5))
    received = []

    async def echo(*args, **kwargs):
        received.append((args, kwargs))
        return args, kwargs

    async with sandbox.open(host_calls={"echo": echo}) as kernel:
        code = "a[1][0, 0] = True\nargs, kwargs = echo(p, a, i=i)\necho(*args, **kwargs)"
        await cell_output(kernel, code, p=plain, a=arrays, i=images)
    (same_plain, same_arrays), kwargs = received[1]
    assert repr(same_plain) == repr(plain)
    for got, sent in zip(same_arrays, arrays, strict=True):
        assert type(got) is type(sent)
        np.testing.assert_array_equal(got, sent, strict=True)
    assert kwargs == {"i": images}


@pytest.mark.parametrize("value", [object(), {1}, np.array(["a"]), Image.new("L", (0, 4))])
async def test_an_unserializable_variable_does_not_restart_the_kernel(kernel, cell_output, value):
    await cell_output(kernel, "kept = 1")
    with pytest.raises(InputError, match="cannot enter the sandbox"):
        await kernel.run("pass", {"value": value})
    assert await cell_output(kernel, "print(kept)") == "1"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("look('nope')", "ToolError: No image nope"),
        ("look('')", "ToolError: Name an image"),
        ("look()", "ToolError: look(): missing a required argument: 'name'"),
        ("look(5)", "ToolError: look(): AttributeError; check the arguments"),
        ("look(print)", "TypeError: values of type builtin_function_or_method cannot be passed"),
        ("look(bytes(5000))", "ValueError: too large to pass to the host"),
    ],
)
async def test_a_failed_host_call_is_an_exception_in_the_cell(sandbox, cell_output, call, message):
    async def look(name):
        if not name.strip():
            raise InputError("Name an image")
        if name != "cup":
            raise ToolError(f"No image {name}")
        return Image.new("RGB", (400, 300))

    async with sandbox.open(SandboxLimits(message_bytes=4096), {"look": look}) as kernel:
        error = (await kernel.run(f"\n{call}")).error
        assert (error.kind, error.line) == ("exception", 2)
        assert error.message.startswith(message)
        assert await cell_output(kernel, "print(look(name='cup').size)") == "(400, 300)"


@pytest.mark.parametrize("failure", [UnavailableError, TimeoutError, ConnectionError])
async def test_an_outage_in_a_host_call_reaches_the_caller(sandbox, failure):
    async def ask():
        raise failure("down")

    async with sandbox.open(host_calls={"ask": ask}) as kernel:
        with pytest.raises(failure, match="down"):
            await kernel.run("ask()")
        result = await kernel.run("print(1)")
        assert (result.output, result.restarted) == ("1\n", True)


async def test_threads_may_make_host_calls(sandbox, cell_output):
    async def double(number):
        return 2 * number

    code = """
        from concurrent.futures import ThreadPoolExecutor
        print(list(ThreadPoolExecutor(8).map(double, range(50))) == list(range(0, 100, 2)))
    """
    async with sandbox.open(host_calls={"double": double}) as kernel:
        assert await cell_output(kernel, code) == "True"


async def test_concurrent_kernels_share_no_state(sandbox, cell_output):
    everyone = asyncio.Barrier(32)

    async def use(number):
        async with sandbox.open() as kernel:
            await cell_output(kernel, "import os, random, numpy as np; open(str(n), 'w')", n=number)
            await everyone.wait()
            assert await cell_output(kernel, "print(n, *os.listdir())") == f"{number} {number}"
            return (await cell_output(kernel, "print(random.random(), np.random.rand())")).split()

    draws = await asyncio.gather(*map(use, range(32)))
    assert len({draw for pair in draws for draw in pair}) == 64


@pytest.mark.parametrize("seconds", [0, -1, math.nan, math.inf])
def test_limits_are_checked(seconds):
    with pytest.raises(InputError, match="seconds"):
        SandboxLimits(seconds=seconds)
