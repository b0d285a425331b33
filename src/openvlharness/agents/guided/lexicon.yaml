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
  # A word after one of these is a verb.
  before_verb: i you we it this that please kindly to , .
  # "can" is a verb before one of these, and a noun in "a trash can".
  after_modal_can: you i we be one any a the
  # "present" is a noun after one of these, and an adjective in "is there a dog present".
  occasions: christmas xmas birthday wedding anniversary graduation holiday
  irregular_plurals: people men women children mice geese feet teeth cattle sheep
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
  colors: red orange yellow green blue purple pink brown white black grey gray silver
  generic_nouns: object objects thing things something anything

  # What a condition can name, if an object's own crop is to show it.
  garments: >-
    hat cap helmet hardhat shirt t-shirt tshirt top jersey sweater jumper hoodie jacket coat vest
    suit dress skirt apron uniform scarf tie mask wetsuit glasses sunglasses goggles shorts jeans
    pants trousers gloves shoes boots
  possessions: beard moustache mustache hair umbrella backpack bag handbag lid collar saddle
  # These take no article.
  pairs: glasses sunglasses goggles shorts jeans pants trousers gloves shoes boots skis clothes
  person_kinds: >-
    man men woman women boy boys girl girls child children kid kids baby babies adult adults lady
    ladies male males female females
  picks: left leftmost right rightmost largest biggest larger bigger smallest smaller
  # Counting boxes does not count these.
  uncountable: >-
    kind type sort species breed variety different color colour time pair row group layer level
    floor year month day hour minute second calorie inch percent dollar word letter line page way
  surfaces: table tray plate desk floor ground surface counter paper cloth dish
  # COCO classes that a detector and a small model seldom both overlook, even in a busy scene.
  conspicuous_classes: >-
    person cat dog horse sheep cow elephant bear zebra giraffe airplane bus train bed couch
  # With one of these, a question need not be about something that is in view.
  suppositions: if average typical usually normally generally missing absent out outside behind
  # Beside the function words and COCO's classes, a slip is corrected only to one of these.
  common_words: >-
    color colour wearing holding sitting standing doing bigger smaller larger count men women children
    coins pills screws cards describe
  # The commonest words of questions in some other languages with the Latin alphabet.
  foreign_words: >-
    wie viele gibt es ist sind das der die den dem ein eine einen wo wer welche auf im hay un una que
    qué el la los las en de combien est il une le les des y quel quelle quante quanti ci sono che di
    macht er een het hoeveel zijn wat há um uma tem na
  # Beside COCO's classes, these are recognized in other languages.
  translated_nouns: man woman child animal coin pill screw card tree window

  # For comparing an answer with the options of a question.
  fillers: the a an at about and then it one is to on of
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
  # What a question may start with, at no change to its meaning.
  preamble:
    - 'please|hey|hi|ok|okay|so|now|and|just|quick question|question|yes or no|(?:can|could|would|will) you(?! see| find| spot)'
    - 'tell me|do you know|let me know|i wonder|i am wondering|i(?:''d| would) like to know|i (?:want|need) to know'
    - 'check(?= if| whether)|roughly|approximately|about(?= how)'
  # What it may contain anywhere.
  padding:
    - '(?:in|on|of|from) (?:(?:both|all)(?: of)? )?(?:the |this |that |these |my )?(?:(?:whole|entire) )?(?:image|img|picture|pic|photo(?:graph)?|scene|shot)s?(?! frames?| albums?| booths?)'
    - 'in (?:the |this )?(?:view|frame)|here|(?:in )?total|in all|altogether|combined|together$|overall|exactly$|at all$'
    - 'please|thanks|for me|yes or no|do you think|right now'
  image_shows:
    - '(?:does|if|whether) (?:the|this) (?:image|picture|photo(?:graph)?|scene) (?:show|contain|have|include|feature|depict)s?'
  number_of:
    - '(?:(?:what is|give(?: me)?|find|state|report|i need|count) )?(?:the |a )?(?:number|count|quantity|tally) of'
    - 'count(?: up)?(?: how many)?'
  # Between a noun and its conditions.
  filler:
    - '(?:(?:can|do|did) (?:you|we|i)|(?:you|we) can) (?:see|count|spot|find)|(?:can )?be (?:seen|found)|you see'
    - 'does (?:it|(?:the|this) (?:image|picture|photo(?:graph)?|scene)) (?:show|contain|have|include)'
    - 'is|are|all|that|who|which|there|and|also|currently|anywhere|visible|present|shown|pictured|depicted|featured|seen|appears?'
  # The states and actions that a crop shows.
  state:
    - '(?:turned|switched) o(?:n|ff)|(?:sitting|lying|laying)(?: down)?|standing(?: up)?|seated|kneeling|walking|running'
    - 'jumping|flying|swimming|sleeping|asleep|awake|eating|drinking|grazing|smiling|open|closed|empty|full|wooden|striped'
  place_preposition: ['on top of|in front of|next to|on|in|at|inside|near|beside|behind|under|by|around']
  question_opening: ['(?:how|what|which|who|whose|where|when|why|is|are|was|were|do|does|did|can)\b']
  # A sentence that is all one of these only says how to answer, and a bare answer satisfies it.
  format_instruction:
    - '(?:please |just |only )*(?:answer|reply|respond|give|output|return|use|choose|pick|select|be|keep it)(?: (?:me|the|a|an|in|with|using|only|just|of|or|from|as|your|this|question|answer|directly|given|following|please|one|single|very|short|brief(?:ly)?|concise(?:ly)?|word|phrase|number|digits?|integer|count|yes|no|left|right|correct|best|options?|option''s|choices?|letter|inside|backticks|above|below))+'
    - '(?:just |only )?(?:the |a |one )?(?:number|word|digits?)(?: only)?(?: please)?|yes or no|options|choices|thanks?(?: you)?'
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

# Casual wording, as a regular expression, with its plain form.
casual:
  '(?<=can )u|(?<=do )u|(?<=could )u': you
  'r(?= there| in the pic| the(?:se|y)? | wearing)': are
  'ppl': people
  'pls|plz': please
  '(?:whats|wats)': what is
  '(?:wat|wut)': what
  'gimme': give me
  'howmany|how (?:may|man|manny)(?= [a-z]+s\b| people)': how many
  '(?<=is )their(?= an? )|(?<=are )their(?= any |\?|$)': there
  '(?:num|no\.|\#)(?: of)(?= )|num(?= )': number of
casual_about_objects:  # a document may have a column of this name
  '^(?:(?:what is|what''s|give me|do) )?(?:the |a )?head ?count': how many people are there

# The questions that are recognized in other languages.
translations:
  - How many {nouns} are there?
  - How many {nouns} are in the picture?
  - How many {color} {nouns} are there?
  - How many people are wearing hats?
  - How many people are wearing helmets?
  - How many people are wearing glasses?
  - How many {nouns} are sitting?
  - How many {nouns} are standing?
  - Is there {a_noun}?
  - Is there {a_noun} in the picture?
  - Do you see {a_noun}?
  - Is there a {color} {noun}?
  - Are there {number} {nouns}?
  - Are there more than {number} {nouns}?
  - Are there fewer than {number} {nouns}?
  - Are there at least {number} {nouns}?
  - What color is the {noun}?
  - Where is the {noun}?
  - What is the {noun} doing?
  - Is the {noun} on the left or on the right?
  - What is in the picture?
  - Describe the picture.
  - What is this?
  - What animal is this?
  - What is the weather like?
  - What does the text say?
  - What is the total?
  - What is the date?
  - How many pages are there?
