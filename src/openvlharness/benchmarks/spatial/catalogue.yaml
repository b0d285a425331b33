# The spatial benchmarks. Each is the Hugging Face dataset `repo`, stored in `folder` under the data
# directory. In a template, {name} stands for the row's cell in that column.
#
# Rows:
# table           the table file, or a glob pattern
# fallback_table  the file to read if `table` is missing
# part, parts     a column that the loader adds, and its values; each value has its own table
# rows_key        the key of the list of rows, if the file is one JSON object
# id              a template for a row's id; {row} is its position in its table
# grouped_by      rows with the same value here are sampled together, with the last row's labels
# derive          a key of CELL_DERIVERS (dataset.py), which adds or fixes cells
# lazy_columns    columns too large to store with a run
#
# Questions:
# question        the column of the question
# embedded        columns that hold images
# images          templates for image paths; a list cell gives a path per item, an empty cell none
# videos          templates for video paths, which replace `images` in rows that have any
# layout          a key of SPATIAL_LAYOUTS (loading.py), which arranges the media and the text
# video           default frame sampling settings, which the user's own override
#
# Scoring:
# options         the column or columns of the options; if unset, they are inside the question
# gold            the columns of the gold answer, of which the first non-empty one is used
# gold_is_index   the gold answer is an option's zero-based position
# columns         the columns by which the score is broken down; the first is the question type
# numeric         the question types that are answered with a number
# scorer, metric  a key of SPATIAL_SCORERS (scorers.py), and the name of its headline score
# strict          the part of a reply that the official scorer reads, if it needs a bare answer

erqa_spatial:
  about: Embodied reasoning about robot and egocentric images
  repo: FlagEval/ERQA
  folder: ERQA
  table: data/*.parquet
  id: "{question_id}"
  derive: erqa
  embedded: [images]
  layout: at_offsets
  columns: [question_type, pictures]
  strict: whole_reply
mmsi:
  about: Positions, motion and attributes across several images
  repo: RunsenXu/MMSI-Bench
  folder: MMSI-Bench
  table: MMSI_Bench.parquet
  derive: mmsi
  embedded: [images]
  lazy_columns: [thought]
  columns: [question_type, group, difficulty]
mindcube:
  about: A room's layout from two to four views
  repo: MLL-Lab/MindCube
  folder: MindCube
  table: data/raw/MindCube.jsonl
  fallback_table: data/raw/MindCube_tinybench.jsonl
  derive: mindcube
  images: ["data/{images}"]
  gold: [gt_answer]
  columns: [setting]
  scorer: mindcube
  metric: accuracy without translation rows
sparbench:
  about: Depth, distance, camera motion and relations in 20 indoor tasks
  repo: jasonzhango/SPAR-Bench
  folder: SPAR-Bench
  table: data/test-*.parquet
  derive: sparbench
  embedded: [image]
  columns: [task, level, img_type]
  scorer: sparbench
  metric: mean of per-task scores (accuracy, MRA, VCI)
blink:
  about: 14 perception tasks that people solve at a glance
  repo: BLINK-Benchmark/BLINK
  folder: BLINK
  table: "{sub_task}/val-*.parquet"
  part: sub_task
  parts:
    [Art_Style, Counting, Forensic_Detection, Functional_Correspondence, IQ_Test, Jigsaw,
     Multi-view_Reasoning, Object_Localization, Relative_Depth, Relative_Reflectance,
     Semantic_Correspondence, Spatial_Relation, Visual_Correspondence, Visual_Similarity]
  id: "{idx}"
  embedded: [image_1, image_2, image_3, image_4]
  options: [choices]
  columns: [sub_task]
  scorer: by_type
  metric: accuracy, macro over subtasks
omni3d:
  about: Sizes, ratios and counts in 3D from one image
  repo: dmarsili/Omni3D-Bench
  folder: Omni3D-Bench
  table: annotations.json
  rows_key: questions
  id: "{question_index}"
  images: ["images/{image_filename}"]
  columns: [answer_type]
  scorer: omni3d
  metric: row mean (MRA for float, exact for int and str)
omnispatial:
  about: Motion, interaction, spatial logic and perspective in one image
  repo: qizekun/OmniSpatial
  folder: OmniSpatial
  table: OmniSpatial-test/data.json
  id: "{task_type}_{sub_task_type}_{id}"
  derive: omnispatial
  images: ["OmniSpatial-test/{task_type}/{picture}.png"]
  options: [options]
  gold_is_index: true
  columns: [task_type, sub_task_type]
spbench:
  about: Distances, sizes, counts and directions in one or several views
  repo: hongxingli/SPBench
  folder: SPBench
  table: "SPBench-{subset}.parquet"
  part: subset
  parts: [SI, MV]
  id: "{subset}_{id}"
  images: ["{scene_name}/{images}"]
  options: [options]
  gold: [ground_truth]
  columns: [question_type, subset]
  numeric: [object_abs_distance, object_size_estimation, object_counting]
  scorer: by_type
  metric: mean of per-type scores (accuracy, MRA)
viewspatial:
  about: Directions from the camera's view and from a person's
  repo: lidingm/ViewSpatial-Bench
  folder: ViewSpatial-Bench
  table: ViewSpatial-Bench.json
  id: "{row}"
  derive: viewspatial
  images: ["{image_path}"]
  options: [choices]
  columns: [question_type]
spatialtree:
  about: Four levels of spatial ability, in images and videos
  repo: LongfeiLi/SpatialTree-Bench
  folder: SpatialTree-Bench
  table: annotations_plain.parquet
  id: "{session_id}"
  derive: spatialtree
  lazy_columns: [hint]
  images: ["{image}"]
  videos: ["{first_video}"]
  options: [option]
  columns: [question_type, spatree0, spatree1]
  scorer: spatialtree
  metric: row mean over scorable rows (accuracy, MRA)

vsibench: &vsibench
  about: Counts, sizes, distances and routes in videos of rooms
  repo: nyu-visionx/VSI-Bench
  folder: VSI-Bench
  table: test.jsonl
  videos: ["{dataset}/{scene_name}.mp4"]
  options: [options]
  gold: [ground_truth]
  columns: [question_type, dataset]
  numeric: [object_counting, object_abs_distance, object_size_estimation, room_size_estimation]
  scorer: vsibench
  metric: mean of per-task scores (accuracy, MRA; direction levels merged)
  strict: first_word_of_numbers
vsibench_unbiased:
  <<: *vsibench
  about: The rows of vsibench that cannot be answered without the video
  table: test_debiased.parquet
vstibench:
  about: How the camera moves among objects in videos of rooms
  repo: Journey9ni/vstibench
  folder: vstibench
  table: test.json
  videos: ["{video_path}"]
  layout: with_frame_numbers
  options: [options]
  gold: [mc_answer, ground_truth]
  columns: [question_type]
  numeric: [camera_obj_abs_dist, camera_displacement]
  scorer: by_type
  metric: mean of per-type scores (accuracy, MRA)
  strict: first_word
osibench:
  about: Distances, speeds and paths in outdoor walking videos
  repo: HarmlessSR07/OSI-Bench
  folder: OSI-Bench
  table: data.parquet
  id: "{index}"
  videos: ["{file_name}"]
  options: [options]
  columns: [category]
  numeric:
    [absolute_speed, absolute_displacement, trajectory_length, absolute_distance,
     object_3d_localization, depth_aware_counting]
  scorer: osibench
  metric: row mean (accuracy, MRA)
dsibench:
  about: Object and camera motion, in videos also mirrored and reversed
  repo: Viglong/DSI-Bench
  folder: DSI-Bench
  table: "metadatas/{aug}.csv"
  part: aug
  parts: [std, reverse, hflip, reverse_hflip]
  id: "{aug}__row_{row:0>6}"
  videos: ["videos/{aug}/{relative_path}"]
  options: [options]
  gold: [GT]
  columns: [cate, aug]
paibench:
  about: Physical common sense and embodied reasoning in videos
  repo: shi-labs/physical-ai-bench-understanding
  folder: PAI-Bench
  table: data/test-*.parquet
  id: "{row}"
  videos: ["{video_path}"]
  options: [index2ans]
  columns: [category, subcategory]
mmsivideo:
  about: Layout, motion, planning and prediction in one or more clips
  repo: rbler/MMSI-Video-Bench
  folder: MMSI-Video-Bench
  table: mmsivideo.json
  derive: mmsivideo
  lazy_columns: [frames_list]
  images: ["ref_images/{ref_images}"]
  layout: frame_lists
  video: {key_frames: 64}
  question: ori_question
  options: [options]
  gold: [ground_truth]
  columns: [type, group]
cvbench:
  about: Questions across two to four videos
  repo: Dongyh35/CVBench
  folder: CVBench
  table: data/test-*.parquet
  videos: ["{video_1}", "{video_2}", "{video_3}", "{video_4}"]
  video: {max_fps: 1}
  options: [options]
  columns: [task_type]
  scorer: cvbench
perceptioncomp:
  about: Long chains of perception in busy videos
  repo: hrinnnn/PerceptionComp
  folder: PerceptionComp
  table: questions.json
  id: "{key}"
  videos: ["data/{video_id}.mp4"]
  video: {max_fps: 1}
  options: [answer_choice_0, answer_choice_1, answer_choice_2, answer_choice_3, answer_choice_4]
  gold: [answer_id]
  gold_is_index: true
  columns: [category, difficulty]
videomme:
  about: General understanding of short, medium and long videos
  repo: lmms-lab/Video-MME
  folder: Video-MME
  table: videomme/test-*.parquet
  id: "{question_id}"
  videos: ["data/{videoID}.mp4"]
  video: {max_fps: 1}
  options: [options]
  columns: [task_type, duration, domain]
videommev2:
  about: Four linked questions about each video, scored as a group
  repo: MME-Benchmarks/Video-MME-v2
  folder: Video-MME-v2
  table: test.parquet
  id: "{question_id}"
  grouped_by: video_id
  videos: ["videos/{video_id}.mp4"]
  video: {max_fps: 1}
  options: [options]
  columns: [group_type, level, second_head, third_head]
  scorer: videommev2
  metric: mean non-linear group score
