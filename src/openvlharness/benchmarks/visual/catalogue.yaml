# The visual benchmarks. Each one's rows are the table <name>.tsv in the data directory.
#
# about               a one-line description
# rows                the number of rows in the published table
# scorer              the type of answer, which chooses the scorer (catalogue.py)
# folder              the images are in images/<folder>/; if unset, they are embedded in the table
# built_from          the Hub dataset that the table is built from, if the table is not hosted
# encrypted           a list column that is encrypted, along with the question and the answer
# layout              a key of VISUAL_LAYOUTS, which arranges the question, options and images
# columns             the columns by which the score is broken down
# flags               0/1 columns whose combination is the breakdown, in place of `columns`
# gold, gold_is_list  the column of the gold answer, and whether it lists several
# labelled            boxes have class labels, and the ground truth comes from GLIP's COCO files
# web                 the web tools are on by default
# published           the paper's scores for Qwen3-VL-8B-Instruct, without and with the harness
#
# For `scorer: judged`:
# protocol            the default judge prompt, which the setting judge_prompt replaces
# fixed_protocol      ignore that setting
# authors_judge       the authors' own protocol, which is used when the setting says hle
# answer_line         judge only the text after the first or last "Answer:"
# max_response_chars  truncate the response that the judge is sent
# question_after      send the judge only the part of the question after this text
# side_metrics        lexical metrics that are reported beside the judged accuracy

FSC147_val:
  rows: 1286
  about: Count one kind of object in crowded photos
  scorer: count
  folder: FSC147
  published: [15.32, 37.71]
CountQA:
  rows: 1528
  about: Count everyday objects in cluttered scenes
  scorer: count
  folder: CountQA
  built_from: Jayant-Sravan/CountQA
  published: [32.00, 48.56]
PixmoCount_val:
  about: Count a few objects in web photos
  scorer: count
  folder: PixmoCount
  built_from: allenai/pixmo-count

FSCD_147_bbox_val:
  rows: 1286
  about: Box every instance of one class in crowded photos
  scorer: boxes
  folder: FSC147
  published: [1.79, 23.52]
FSCD_LVIS_bbox_val:
  rows: 1181
  about: Box every instance of one LVIS class
  scorer: boxes
  folder: LVIS
  published: [1.47, 27.37]
ODinW13_bbox_val_qwen3:
  rows: 4938
  about: Detect and label objects in 13 domains
  scorer: boxes
  labelled: true
  folder: ODinW
  columns: [domain]
  published: [39.80, 50.40]

RealWorldQA:
  rows: 765
  about: Multiple choice on everyday and driving scenes
  scorer: choice
  layout: options_in_lines
  published: [71.37, 72.67]
VStarBench:
  rows: 191
  about: Find small details in large photos
  scorer: choice
  layout: options_in_lines
  columns: [category]
  published: [83.24, 83.24]
FREAK_MCQ:
  rows: 994
  about: Multiple choice on details that defy common sense
  scorer: choice
  folder: FREAK
  layout: prompt
  gold: mcq_GT
  columns: [category]
  published: [36.42, 36.82]
HallusionBench:
  about: Yes or no on illusions and edited figures
  scorer: yes_no
  columns: [category, l2-category]
  published: [57.76, 59.07]

MMSIBench_wo_circular:
  rows: 1000
  about: Spatial reasoning across several images
  scorer: spatial_choice
  layout: options_in_a_line
  columns: [category]
  published: [31.60, 33.00]
ERQA:
  rows: 400
  about: Embodied reasoning, with images inside the text
  scorer: spatial_choice
  layout: at_offsets
  columns: [question_type]
  published: [44.00, 43.00]
EmbSpatialBench:
  rows: 3640
  about: Spatial relations from an agent's point of view
  scorer: spatial_choice
  layout: listed_options
  columns: [data_source]
  published: [78.37, 78.90]
MindCubeBench_tiny_raw_qa:
  rows: 1040
  about: Work out a scene's layout from a few views
  scorer: spatial_choice
  folder: MindCube
  layout: at_markers
  columns: [category]
  published: [28.36, 55.48]
SparBench_tiny:
  rows: 1000
  about: Depth, distance, camera motion and relations in 20 tasks
  scorer: spar
  layout: by_task
  columns: [task]
  published: [39.55, 43.73]

MMSearch:
  rows: 171
  about: Questions on news and rare knowledge that need a search
  scorer: judged
  web: true
  folder: MMSearch
  columns: [area, subfield]
  answer_line: last
  max_response_chars: 2000
  side_metrics: [f1]
  published: [14.04, 51.46]
MMSearchPlus:
  rows: 311
  about: Search from faint clues in up to five images
  scorer: judged
  web: true
  folder: MMSearchPlus
  encrypted: alternative_gt_answers
  columns: [difficulty, category, subtask]
  answer_line: first
  side_metrics: [f1, exact_match]
  published: [1.29, 14.79]
RealXBench:
  rows: 194
  about: Questions that join perception, search and reasoning
  scorer: judged
  web: true
  folder: RealXBench
  flags: [perception, search, reason]
  authors_judge: realxbench
  answer_line: first
  side_metrics: [f1]
  published: [22.16, 34.71]
FVQA_test:
  rows: 1800
  about: Facts about what an image shows
  scorer: judged
  web: true
  folder: FVQA
  published: [28.39, 55.00]
FVQA_test_300:
  rows: 300
  about: 300 fixed rows of FVQA_test
  scorer: judged
  web: true
  folder: FVQA
hle:
  rows: 330
  about: The questions of Humanity's Last Exam that have an image
  scorer: judged
  web: true
  folder: HLE
  columns: [category]
  published: [6.36, 10.30]
BrowseCompVL:
  rows: 399
  about: Browse in several steps, starting from an image
  scorer: judged
  web: true
  folder: BrowseCompVL
  gold: ground_truth_list
  gold_is_list: true
  columns: [category, l2-category]
  published: [21.05, 32.33]
MMBrowseComp:
  rows: 243
  about: Browse for evidence that lies in images and videos
  scorer: judged
  web: true
  folder: MMBrowseComp
  encrypted: checklist
  layout: text_first
  columns: [category]
  authors_judge: mmbrowsecomp
  question_after: "Question: "
VDRBench:
  rows: 500
  about: Research that starts with a search by image
  scorer: judged
  web: true
  folder: VDRBench
  columns: [difficulty, category]
  answer_line: first
  side_metrics: [f1, exact_match]
VisBrowseBench:
  rows: 169
  about: Browse and compare the images found on the way
  scorer: judged
  web: true
  folder: VisBrowseBench
  encrypted: ground_truth_list
  gold: ground_truth_list
  gold_is_list: true
  columns: [category, l2-category]
  authors_judge: vbb
Infoseek_GDM_test: &infoseek
  rows: 2000
  about: Look up facts about the entity in a photo
  scorer: judged
  web: true
  folder: Infoseek_GDM
Infoseek_GDM_test_300:
  <<: *infoseek
  rows: 300
  about: 300 fixed rows of Infoseek_GDM_test
EncyclopedicVQA_test: &encyclopedic
  rows: 1960
  about: Encyclopedic questions on species and landmarks
  scorer: judged
  web: true
  folder: EncyclopedicVQA
EncyclopedicVQA_test_300:
  <<: *encyclopedic
  rows: 300
  about: 300 fixed rows of EncyclopedicVQA_test

SimpleVQA: &simple
  rows: 2025
  about: Short factual questions in English and Chinese
  scorer: judged
  folder: SimpleVQA
  protocol: simplevqa
  fixed_protocol: true
  published: [54.33, 70.00]
SimpleVQA_300:
  <<: *simple
  rows: 300
  about: 300 fixed English rows of SimpleVQA
  protocol: hle
  fixed_protocol: false
FREAK_VQA:
  rows: 799
  about: Open questions on details that defy common sense
  scorer: judged
  folder: FREAK
  layout: prompt
  gold: GT
  columns: [category]
  protocol: abc
  fixed_protocol: true
  published: [44.68, 37.05]

ChartQA_TEST:
  about: Questions on bar, line and pie charts
  scorer: relaxed_accuracy
  built_from: HuggingFaceM4/ChartQA
  layout: short_answer
  columns: [written_by]
DocVQA_VAL:
  about: Questions on scanned forms, letters and reports
  scorer: anls
  built_from: lmms-lab/DocVQA
  layout: short_answer
MMLongBench_DOC:
  about: Questions on long PDFs, some with no answer
  scorer: long_document
  built_from: yubo2333/MMLongBench-Doc
  layout: long_document
  columns: [doc_type, answer_format]
