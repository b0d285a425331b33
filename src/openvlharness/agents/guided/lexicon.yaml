# The English words that the guided strategy's question parsers know.
# A list of words is one string, so that YAML does not read "no" or "on" as a boolean.

# Lists of words, separated by spaces.
words:
  articles: a an the any some my your his her their our
  demonstratives: this that these those
  coordinators: and or than plus , &
  question_words: how what what's which who whose where where's when why
  # The word after one of these is a verb.
  subject_pronouns: i you we
  directions: left right leftmost rightmost above below over under beneath underneath higher lower

  # Function words, which end a noun phrase and add no condition. They are grouped by part of speech.
  auxiliaries: is isn't are aren't was were be been have has had do does don't did
  modals: can could would will should may might
  quantifiers: >-
    many much all both each every either more most less fewer least no one two three four five
    single several multiple distinct individual total
  adverbs: >-
    not just only also exactly altogether currently really actually clearly anywhere somewhere
    approximately precisely roughly visible
  verbs: >-
    see seen sees find found detect detected identify observe counted counting enumerate tell give
    say know want need let confirm determine looking appear appears shown showing showed contain
    contains contained include includes included featured depict depicts depicted pictured captured
    exist exists located positioned placed situated sit sits got compared wondering
  # These can also be part of an object's name, as in "TV stand" or "check mark".
  verbs_or_nouns: >-
    spot notice count tally state report check look make show shows feature features lie lies stand
    stands
  image_nouns: image picture photo photograph pic scene shot snapshot view figure frame
  other_nouns: >-
    number amount quantity instance instances presence side sides direction relation respect viewer
    viewer's perspective half part distance front being present up out
  other_function_words: >-
    whether if am i'd i'm me us it it's its they them he she there there's here of in on at to by for
    from with within inside into about as across around near next beside between against toward
    towards per so but other another yes ones overall please kindly ok okay hey hi like relative
    further farther curious sure anything thanks close closer closest nearer nearest far farthest
    furthest away without behind

  # Words that narrow a question in a way that a detector's count does not capture.
  conditions: >-
    not without except besides behind front background foreground top bottom middle center centre
    open closed empty full off one single two three four five six several multiple only looking
  # The object asked about follows one of these, whatever came before.
  anchors: many number count quantity there whether if
  # A noun phrase after one of these is a place, not the object asked about.
  place_prepositions: in on at inside
  # In "left of the cup" and "compared with the cup", the cup is the reference object.
  reference_prepositions: of to than from with against
  # A word after one of these is a verb.
  before_verb: i you we it this that please kindly to , .
  # "can" is a verb before one of these, and a noun in "a trash can".
  after_modal_can: you i we be one any a the
  # "present" is a noun after one of these, and an adjective in "is there a dog present".
  occasions: christmas xmas birthday wedding anniversary graduation holiday
  irregular_plurals: people men women children mice geese feet teeth cattle
  # These look like plurals, but do not end a noun phrase: "sports ball".
  plural_modifiers: sports tennis
  # Nouns that look like participles.
  not_participles: >-
    building painting ceiling drawing railing awning clothing string spring swing dumpling earring
    duckling seedling topping opening crossing seed weed

  more: more
  fewer: fewer less
  nearer: close closer closest near nearer nearest front
  farther: far farther farthest further furthest behind distance distant
  viewers: camera lens viewer photographer
  colors: red orange yellow green blue purple pink white black grey gray
  generic_nouns: object objects thing things something anything

  # For comparing a reply with a conclusion.
  fillers: the a an at about and then it
  negations: no not never none

# Each side of an image, with the words that name it.
sides:
  left: left leftmost
  right: right rightmost
  above: above over higher top
  below: below under beneath underneath lower bottom

# Regular expressions, each a list of alternatives that match whole words.
patterns:
  count: ['many|count\w*|quantity|tally|more|fewer', '(?:number|amount|total) of']
  presence: ['there|any|see|seen|spot|visible|present|pictured', '(?:appear|contain|feature|includ|show)\w*']
  negation: ['no|not|none|never|without|except|missing|absent', '\w*n''t\w*']
  # A sentence with one of these only says how to answer.
  format_instruction: ['answer|reply|respond|output|options?|choices|thanks?|brief|word|digits?']
  # The question means no particular object.
  indefinite_object: ['(?:a|an|any|some|which|every|all|each) object']
  rotation: ['(?:turn|rotat|pan|yaw|swing|swung|swivel)\w*']
  # The answer is calculated, so it need not be printed in the image.
  calculation:
    - 'sum|add|plus|minus|difference|average|mean|twice|double|half|split|each|per|without|times'
    - 'round(?:ed)?|combined|together|convert|percent(?:age)?|absolute|if|more|less'
  # "How much was refunded?" implies the sign, so its answer needs none.
  implied_sign:
    - 'refunded|discounted|saved?|lost|lose|spen[dt]|withdr[ae]wn?|deducted|paid|pay|owed?'
    - 'f[ae]ll|drop(?:ped)?|decreased?'

  video: ['video|clip|footage|recording|film|movie']
  motion:
    - 'mov(?:e|es|ed|ing|ement)|motion|go|goes|going|went|driv(?:e|es|ing)|drove|travel\w*|headed'
    - 'heading|walk(?:s|ed|ing)?|run(?:s|ning)?|ran|fl(?:y|ies|ying|ew)|roll(?:s|ed|ing)?'
    - 'swim(?:s|ming)?|rid(?:e|es|ing)|slid(?:e|es|ing)?|drift\w*|stationary|(?:stay|stand)\w* still'
  passing:
    - '(?:pass(?:es|ed|ing)?|cross(?:es|ed)?)(?: by| through)?'
    - '(?:go|goes|went|driv\w+|drove|walk\w*) (?:by|past|through)'
  returns: ['return\w*|reappear\w*', '(?:come|comes|came|put|placed|brought) back']
  leaves:
    - 'leav(?:e|es|ing)|disappear\w*|vanish\w*|exit\w*|depart\w*|remov\w+|gone'
    - '(?:taken|take|takes|took|lifted|picked)(?: away| out| off| up)?'
    - '(?:go|goes|went) (?:away|out)|last (?:seen|visible)'
  arrives:
    - 'appear\w*|enter\w*|arriv\w+|show(?:s|ed)? up|(?:come|comes|came)(?: in(?:to)?)?'
    - 'added|first (?:seen|visible)'
  # Words about the passing of time, which add no condition to a question about a video.
  over_time:
    - 'at (?:any|some) (?:point|time|moment)|ever|any ?time|in (?:total|all)|different|unique'
    - 'separate|whole|entire|respectively|remain\w*|still|then|now'
    - '(?<=are )left(?! of| or)|(?<=is )left(?! of| or)'
  simultaneous:
    - 'at (?:once|a time|one time|the same time|most)|simultaneous\w*|max(?:imum)?|together'
  asks_when:
    - '^when|[,.] when|(?:what|which) (?:time|point|moment|second)|(?:me|know) when'
    - 'after how many seconds|how (?:soon|long until|long before)'
  direction: ['left|right|up|down|upwards?|downwards?|towards?|away|closer|top|bottom']
  position_in_row: ['left|right|middle|cent(?:er|re|ral)']

# Each direction of motion, as the evidence words it, with a regular expression for a question's words.
motion_directions:
  left: 'left(?:wards?)?'
  right: 'right(?:wards?)?'
  up: 'up(?:wards?)?|top'
  down: 'down(?:wards?)?|bottom'
  toward the camera: 'towards? (?:the camera|us|me)|closer'
  away from the camera: 'away'
