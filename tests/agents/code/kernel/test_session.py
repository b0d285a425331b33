import pytest
from PIL import Image as PIL

from openvlharness.agents.code.kernel.api_reference import API_SECTIONS
from openvlharness.agents.code.kernel.session import KernelSession
from openvlharness.agents.code.settings import CodeSection
from openvlharness.backends.protocols import SpatialBackends
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video import Video
from openvlharness.media.video_file import open_video
from openvlharness.media.video_settings import VideoSettings
from openvlharness.sandbox.kernel import Sandbox
from tests.support import numbered_videos
from tests.support.images import as_image
from tests.support.synthetic_blocks import BlockScene

BACKEND_FIELDS = ("detector", "segmenter", "outliner", "tracker", "reconstructor")


def solid_image(shade, size=(40, 30)):
    return as_image(PIL.new("RGB", size, (shade, 0, 0)))


def make_clip(count, fps=None, seconds=None):
    return Video.from_frames("clip", [solid_image(n) for n in range(count)], seconds, fps=fps)


def test_inputs_are_pil_images_and_drawing_on_one_leaves_the_input(kernel_for):
    first = solid_image(10)
    kernel = kernel_for("text", first, solid_image(20, (8, 6)), references=[solid_image(30)])
    assert kernel.value("[(i.frame_index, i.size) for i in InputImages]") == [
        (0, (40, 30)),
        (1, (8, 6)),
    ]
    assert kernel.value("np.array(RefImages[0].image)[0, 0].tolist()") == [30, 0, 0]
    outcome = kernel.ok("""
        import copy
        from PIL import ImageDraw
        marked = InputImages[0]
        ImageDraw.Draw(marked).point((0, 0), "white")
        show(marked, InputImages[0], copy.deepcopy(InputImages[0]))
    """)
    corners = [shown.image.pixels().getpixel((0, 0)) for shown in outcome.shown]
    assert corners == [(255, 255, 255), (10, 0, 0), (10, 0, 0)]
    assert outcome.shown[1].image is first


def test_a_sampled_video_keeps_its_absolute_indices_and_true_frames(kernel_for, tmp_path):
    numbered_videos.write_numbered_video(path := tmp_path / "clip.mp4")
    kernel = kernel_for(
        open_video(path, "clip", PixelCache()).with_settings(VideoSettings(max_fps=5))
    )
    assert kernel.value("InputImages[1:4].frame_indices") == [5, 10, 15]
    assert kernel.value("Metadata.fps, Metadata['num_images'], Metadata.total_frames") == (
        25,
        12,
        60,
    )
    shown = kernel.ok("show([f.copy() for f in InputImages[:5]], InputImages.at_frame(7))").shown
    assert [numbered_videos.read_frame_number(each.image) for each in shown] == [
        0,
        5,
        10,
        15,
        20,
        7,
    ]
    assert "at_frame" in kernel.error("InputImages[55]")


def test_time_uses_each_videos_timestamps_and_fails_without_them(kernel_for):
    kernel = kernel_for(make_clip(4, seconds=[0, 0.1, 1, 3]), make_clip(6, fps=2), make_clip(3))
    assert kernel.value("Metadata.fps, [v['num_frames'] for v in Metadata.videos]") == (
        None,
        [4, 6, 3],
    )
    assert kernel.value("[Time.seconds_to_frame(s, 1) for s in (-1, 0.5, 0.6, 9)]") == [0, 1, 2, 3]
    assert kernel.value("Time.frame_range_to_seconds(1, 4, video_index=2)") == 1.5
    assert kernel.value("Time.frame_to_seconds(InputImages_2[3])") == 1.5
    assert kernel.value("Time.frame_range_to_seconds(np.median([0, 4]), 6, 2)") == 2
    assert "video_index must be one of [1, 2, 3]" in kernel.error("Time.frame_to_seconds(1)")
    assert "without times" in kernel.error("Time.get_frame_at_time(1, 3)")
    assert kernel.error("InputImages").startswith("NameError")


def test_a_follow_up_adds_inputs_and_keeps_variables(kernel_for):
    kernel = kernel_for(solid_image(1))
    kernel.ok("kept = 7")
    kernel.session.add([solid_image(1), solid_image(2), make_clip(3)])
    assert kernel.value("kept, len(InputImages), len(InputImages_1), len(InputImages_2)") == (
        7,
        2,
        2,
        3,
    )


def test_modules_and_tools_are_available_under_every_alias(kernel_for):
    kernel = kernel_for()
    kernel.ok("from tools import Geometry as G; assert G is Geometry is tools.Geometry")
    assert kernel.value("int(ndimage.label(np.eye(2))[1]), scipy.signal is signal") == (2, True)
    assert kernel.value("len(InputImages), __import__('re').compile('a').pattern") == (0, "a")
    assert "belongs to the API" in kernel.ok("show = Mask = 3").stdout
    assert kernel.value("callable(show), Mask.area([[1]])") == (True, 1)


def test_variables_are_summarised_when_new_or_changed_and_never_by_value(kernel_for):
    kernel = kernel_for(make_clip(5))
    outcome = kernel.ok("""
        import re
        big, word, _own, f = np.zeros((512, 1024), "f4"), "secret", 1, lambda: 1
        table, frames, items = dict.fromkeys("abcdefg"), InputImages[::2], []
    """)
    assert {v.name: v.summary for v in outcome.variables} == {
        "big": "ndarray, shape=(512, 1024), dtype=float32, 2.0 MB",
        "word": "str, len=6",
        "table": "dict, len=7, keys=['a', 'b', 'c', 'd', 'e']",
        "frames": "Frames, len=3, frame_indices=[0, 2, 4]",
        "items": "list, len=0",
    }
    outcome = kernel.run("items.append(1); word = 'hidden'\nfresh = 1\n1 / 0")
    assert [(v.name, v.new) for v in outcome.variables] == [("items", False), ("fresh", True)]
    assert (outcome.error.line, outcome.error.message) == (3, "ZeroDivisionError: division by zero")
    kernel.session.drop_variables(outcome.new_names)
    assert kernel.value("'fresh' in dir(), items") == (False, [1])


def test_stderr_is_separate_and_a_bare_expression_is_not_echoed(kernel_for):
    outcome = kernel_for().ok("import sys; print('out'); print('e' * 9999, file=sys.stderr); 42")
    assert (outcome.stdout, outcome.stdout_length, outcome.stderr) == ("out\n", 4, "e" * 4000)


def test_shown_images_are_labelled_and_limited(kernel_for):
    kernel = kernel_for(solid_image(1), solid_image(2))
    outcome = kernel.ok("""
        é = np.zeros((4, 4, 3), np.uint8); show(é[::2],
            InputImages[1])
        show(é, label="mine")
        plt.imshow(InputImages[0]); plt.show()
        show(Graph.plot([1, 2]))
    """)
    labels = ["é[::2]", "InputImages[1] (frame 1)", "mine", "figure", "Graph.plot([1, 2])"]
    assert [shown.label for shown in outcome.shown] == labels
    assert "trend: increasing" in outcome.stdout
    outcome = kernel.ok("show(InputImages); plt.plot([1])", images_left=1)
    assert (len(outcome.shown), outcome.not_shown) == (1, 2)
    assert kernel.error("show('a.png')").startswith("TypeError")


def test_return_answer_converts_and_validates_values(kernel_for):
    kernel = kernel_for()
    for written, text in [
        ("' B '", "B"),
        ("np.float32(0.1)", "0.1"),
        ("np.int64(3)", "3"),
        ("np.array(2.5)", "2.5"),
        ("{'é': np.arange(2)}", '{"é": [0, 1]}'),
    ]:
        outcome = kernel.ok(f"ReturnAnswer('first'); ReturnAnswer({written}); print('on')")
        assert (outcome.answer, outcome.stdout) == (text, "on\n")
    for written in ("np.nan", "np.float32('inf')", "[math.nan]", "' '", "None", "object()"):
        outcome = kernel.run(f"ReturnAnswer({written})")
        assert outcome.answer is None
        assert outcome.error.message.startswith(("ValueError: the answer", "TypeError: the answer"))


def test_a_timeout_keeps_variables_or_reports_a_restart(kernel_for):
    kernel = kernel_for(solid_image(9), cell_seconds=1)
    kernel.ok("kept = 1")
    outcome = kernel.run("while True: pass")
    assert (outcome.error.kind, outcome.restarted, kernel.value("kept")) == ("timeout", False, 1)
    outcome = kernel.run("import signal as s; s.signal(s.SIGINT, s.SIG_IGN)\nwhile True: pass")
    assert (outcome.error.kind, outcome.restarted) == ("timeout", True)
    assert kernel.value("'kept' in dir(), InputImages[0].getpixel((0, 0))") == (False, (9, 0, 0))


def test_printing_gigabytes_costs_one_step(kernel_for):
    kernel = kernel_for()
    outcome = kernel.ok("kept = 1\nfor _ in range(2048): print('x' * (2**20 - 1))")
    assert outcome.stdout_length == 2**31
    assert len(outcome.stdout) < 70_000
    assert kernel.value("kept") == 1


@pytest.mark.parametrize(
    "code",
    [
        "hoard = []\nwhile True: hoard.append(np.empty(2**20))",
        "while True: older.append(np.empty(2**20))",
        "while True: older.append(bytes(2000))",
        "np.ones(2**40)",
    ],
)
def test_exhausting_memory_costs_one_step(kernel_for, code):
    kernel = kernel_for(memory_megabytes=256)
    kernel.ok("kept, older = np.ones(9), [1]")
    assert kernel.run(code).error.kind == "memory"
    assert kernel.value("len(kept), len(np.empty(150 << 20, bool))") == (9, 150 << 20)


@pytest.mark.parametrize("code", ["os._exit(3)", "os.kill(os.getpid(), 9)", "os.abort()"])
def test_a_cell_that_kills_its_process_costs_one_step(kernel_for, code):
    kernel = kernel_for(solid_image(9))
    outcome = kernel.run(f"import os; print('before'); show(InputImages[0]); {code}")
    assert (outcome.error.kind, outcome.restarted) == ("crash", True)
    assert (outcome.stdout, len(outcome.shown)) == ("before\n", 1)
    assert kernel.ok("ReturnAnswer(InputImages[0].getpixel((0, 0))[0])").answer == "9"


def test_the_api_text_lists_only_what_can_run():
    def text(backends, *parts, **more):
        session = KernelSession(Sandbox(), backends, CodeSection(), **more)
        session.add(parts)
        return session.sections()

    cpu = ["Geometry", "Mask", "Time", "Draw", "Graph"]
    assert list(text(SpatialBackends(), solid_image(1))) == [
        "modules",
        "inputs",
        "show",
        "answer",
        *cpu,
    ]
    some = SpatialBackends(detector=BlockScene(), tracker=BlockScene())
    assert "segment_video" not in text(some, solid_image(1))["SAM3"]
    with_video = text(some, make_clip(2))["SAM3"]
    assert "segment_video_by_box(boxes, labels, prompt_frame_idx=0," in with_video
    assert "segment_image_by_box" not in with_video
    everything = text(
        SpatialBackends(**dict.fromkeys(BACKEND_FIELDS, BlockScene())), make_clip(2), ask=print
    )
    assert (*everything, "other_tools") == API_SECTIONS


def test_every_listed_function_exists_in_the_kernel(kernel_for):
    kernel = kernel_for(
        make_clip(2),
        backends=SpatialBackends(**dict.fromkeys(BACKEND_FIELDS, BlockScene())),
        ask=print,
    )
    assert len(kernel.session.callables) > 30
    assert kernel.value(f"all(map(callable, [{', '.join(kernel.session.callables)}]))")
