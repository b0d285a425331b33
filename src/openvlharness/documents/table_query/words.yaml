# The English vocabulary of questions about tables and charts. Entries are regular expressions.

# Spellings that are replaced in questions and labels alike.
spellings:
  'u\.s\.(a\.?)?|u\.s|usa|united states( of america)?|(?<!north )(?<!south )(?<!latin )(?<!central )america': us
  'u\.k\.?|united kingdom|(great )?britain|british': uk
  'united arab emirates': uae
  'european union': eu
  'males?|man': men
  'females?|woman': women
  'reps?': republican
  'dems?': democrat
  'qty': quantity
  'yrs?': years
  '(no|nr)\.? of': number of
  'dk': do not know
  '(\d+)( years)?( old)? ?(\+|plus|(and|or) (older|over|above))(?! ?\d)': '\1 upwards'
  'v/s': vs
  'w(ich|hic|hcih)': which
  'tow': two
  '(more|less|greater|higher|lower|larger|smaller|bigger) that': '\1 than'
  'grey': gray
  'colou?r(s|ed)?': color
  "(do|does|did|is|are|was|were|has|have)n['’`]?t": '\1 not'
  'per ?cent(age)?s?': percent
  'fy ?(?=\d)': ''
  'cheapest': lowest price
  'cheaper': lower price
  'priciest|costliest': highest price
  'expensive|costly': price

# Words that a label may have, and a question that names it may leave out.
optional: the of and in to for or a an inc corp corporation co ltd llc gmbh plc years old s age ages aged
negations: no not non never without neither nor less more under over other excluding
# The headings of a column that answers "how many", and the verbs that such a question may use.
quantity_headings: qty quantity number no of count units pcs pieces
quantity_verbs: ordered order bought buy purchased purchase billed
# The headings of a column that answers "where", and of one that dates its rows.
place_headings: city town location place address country state region venue room site
date_headings: date day month year time period financial fiscal transaction posting invoice order
# What the heading of each kind of column contains.
headings:
  running: balance(?! due)|bal|cumulative|cum|running|ytd|to date|odometer|meter reading|stock level
  rate: rates?|per|each|unit (price|cost)|(?<=\w/)\w{1,5}|average|avg|mean|median|ratio|temperature
  outgoing: (paid|money|cash) out|^out$|debits?|withdrawals?|withdrawn|outgoings?|spent
  incoming: (paid|money|cash) in|^in$|credits?|deposits?|incomings?|received
  amount: ^(amount|cost)
  invoice: ^(invoice|bill)( no| number| ref)?(?=\W*$)
  start_or_end: starts?|begins?|ends?|finish\w*|from|to|until
  stop: ^(station|stop|calling)
  departure: dep|depart\w*|leaves
  arrival: arr|arriv\w*
  origin: origin|^from
  destination: destination|^to
# How the name of an amount ends if a caption's "in millions" is sure to apply to it.
scaled_amounts: >-
  revenue revenues sales turnover income profit profits loss losses costs expenses expenditure
  fees tax taxes assets liabilities equity debt cash ebit ebitda budget
# The words that ask for a running total's last value, for its value today, and for its first.
closing_words: closing final ending end last
current_words: current latest remaining total account
opening_words: opening starting start initial beginning
# What the rows of a timetable may be, and the verbs that a question about them may use.
events: train bus coach tram ferry flight service trip journey session class talk meeting appointment
travel_verbs: go goes going run runs running
departure_verbs: leave leaves leaving depart departs departing
arrival_verbs: arrive arrives arriving land lands
# The words of the grammar that are recognised despite a typo.
misspelt: >-
  difference average median highest lowest largest smallest greatest maximum minimum between value
  percent greater smaller higher country category represent which graph chart segment total ratio
  increase decrease number subtract multiply countries

# For each colour that a chart's reader names, what else people call it.
color_names:
  teal: green blue turquoise cyan
  dark blue: navy black
  dark gray: black
  light gray: white
  gray: silver
  blue: navy
  purple: violet magenta
  pink: red magenta purple
  orange: brown red yellow
  yellow: gold orange brown
  brown: orange red maroon
  red: maroon brown orange
  green: olive teal

# The kind of each word or phrase. The longest match wins, and then the first kind.
kinds:
  # What is asked
  how_many: how man\w|count( of)?
  how_much: how (much|far)|by what
  which: which( one)?|name( of)?|list|label( of)?|what (has|had|shows)
  who: who|where|whose
  when: when|(at )?what time
  what: what|whats|how (big|large|high|low|long|tall)
  represent: (represent|denote|indicate|signif[yi](?!c)|depict|refer|symboli[sz]e|correspond)\w*|stands? for
  whether: whether|true or false|yes or no|is (it|this|that) (true|right|correct)

  # Nouns
  value: >-
    values?|numbers?|amounts?|figures?|data|size|height|length|level|scores?|percent points?|rate|
    frequency|distribution|ratings?|percent terms
  percent: percent|%|shares?|proportions?|portion
  people: people|respondents?|persons?|adults|participants
  mark: bars?|segments?|slices?|sections?|sectors?|(data ?)?points?|columns?|parts?|pieces?|wedges?|pies
  row: rows?|(line )?items?|entr(y|ies)|records?|transactions?|labels|options?
  series: lines?|series|curves?|legends?|graphs
  color: color
  period: (fiscal |financial )?years?|months?|quarters?|days?|dates?|weeks?|periods?|seasons?
  category: >-
    categor(y|ies)|countr(y|ies)|nations?|regions?|states?|cit(y|ies)|compan(y|ies)|brands?|
    (age )?(groups?|ranges|categor(y|ies))|types?|kinds?|places?|areas?|products|answers?|responses?|opinions?|views?|
    reasons?|genders?|ages?|part(y|ies)|teams?|players?|platforms?|sources?|factors?|variables?|
    entit(y|ies)|continents?|industr(y|ies)|departments?|employees?|students?

  # Operations
  sum: (sum|sub|grand) total|sums?|summation|totals?|combined?|(all ?)?together|altogether|cumulative|aggregate|addition
  add: add(s|ed|ing)?( up)?|plus|\+
  mean: average|avg|(arithmetic )?mean
  median: medians?
  mode: >-
    mode|modal|most (frequent|common|repeated|occurring)(ly)? (value|number|percent)|
    (occur|appear|repeat)\w* (twice|(the )?most( often| frequently)?)|repeated
  range: range
  difference: (absolute )?differences?|diff|differs?|gaps?|distance|spread|divergen(t|ce)
  subtract: subtract(ed|ing|ion)?|deduct(ed|ing)?|minus|take away
  ratio: ratio
  divide: divided?|dividing|division|/
  product: product of|multiplication
  multiply: multipl(y|ied|ying)|\*
  times: times
  change: changes?|changed
  increase: increas(e|es|ed|ing)|ris(e|es|en|ing)|rose|gr[oe]w(s|n|th|ing)?|gain(s|ed)?|jump(s|ed)?|(go|went) up
  decrease: decreas(e|es|ed|ing)|declin(e|es|ed|ing)|drop(s|ped)?|fall(s|en|ing)?|fell|reduc(tion|ed?)|(go|went) down|dip
  rank: rank(s|ed|ing)?|position|(?<=st |nd |rd |th )place
  factor: twice|doubled?|thrice|tripled?|half

  # Ranks and positions
  max: >-
    (high|larg|bigg|great|tall|long|wid|b|steep|sharp)est|most|max|maximum|peak(s|ed)?|leading|leads?|
    dominant|dominates?|majority|major|high|large|big|drastic(ally)?|sharp(ly)?
  min: (low|small|short|few|narrow|tini)est|least|min|minimum|low|small
  popular: popular|common(ly)?|preferred|frequent(ly)?|favou?rite
  middle: middle|cent(er|re)
  first: initial|start(ing)?|beginning
  earliest: earliest
  last: last|final|end(ing)?
  latest: latest|most recent|recent|newest
  left: left( ?most)?
  right: right( ?most)?
  top: top( ?most)?|upper( ?most)?
  bottom: bottom( ?most)?|lowermost

  # Comparisons. `more` and `less` take their other side from a later `than`.
  more: more|(high|larg|bigg|great|tall|long)er
  less: less?|lesser|(low|small|short|few)er
  than: than|compared (to|with)|in comparison (to|with)|relative to
  ">=": at least|(more|greater|higher) (than )?or equal( to)?|no less than|>=
  "<=": at most|(less|lower|smaller) (than )?or equal( to)?|no more than|<=
  ">": above|over|exceed(s|ed|ing)?|surpass(es|ed)?|beyond|>
  "<": below|under|<
  "=": equal(s|led)?( to)?|same( value)?( as)?|identical|equivalent( to)?|as (large|big|high|much|many) as|=
  closest: (closest|nearest)( to)?
  any: any|ever
  all: all|every|always|both|entire|whole
  other: others?|rest|remaining
  not: not|except( for)?|excluding|without|other than|apart from|besides

  # Links
  and: and|&|as well as|along with
  or: or
  comma: ',|;'
  to: to|through|till|-
  from: from
  between: between|b / w|among(st)?
  by: by
  versus: versus|vs|against
  before: before|prior to|earlier than
  after: after|later than
  since: since|starting (from|in)
  until: until|up to
  previous: (previous|prior|preceding) (year|month|quarter)|(year|month) (before|earlier)

  # Words that ask for something that the grammar cannot do.
  unsupported: >-
    why|how|will|would|should|if|predict\w*|expect\w*|next|title|axis|axes|each|per|deviation|
    variance|trend|cross\w*|intersect\w*|meet|consecutive|only|no|never|square\w*|odd|even|prime|
    round\w*|describe|explain|summari[sz]e|sort\w*|arrange\w*|ascending|descending|but|adjacent|
    constant|stable|fluctuat\w*|oldest|youngest|worst|better|worse|near|almost|nearly|cuts?|
    diverging|converg\w*|missing|suppose|lighter|darker|black|white|red|orange|yellow|green|blue|
    purple|pink|brown|gray|(first|last) name

  filler: >-
    the|a|an|of|in|on|at|for|with|as|is|are|was|were|be|been|being|do|does|did|has|have|had|having|
    s|it|its|their|they|them|there|this|that|these|those|then|here|one|ones|can|could|you|we|i|me|my|
    please|tell|give|given|find( out)?|calculate|compute|determine|identify|work out|get|gets|got|take|
    check|look at|consider(ed|ing)?|result(ant)?|according( to)?|based|as per|out|about|around|during|
    across|within|overall|approximate(ly)?|exact(ly)?|respectively|or not|also|just|actually|
    (in|from|on) (the )?(above|below|following) (chart|graph|table)|(above|below) (chart|graph|table)|
    (bar |line |pie )?(chart|graph|plot|diagram)|pie|table|image|picture|document|report|survey|
    show(s|n|ed|ing)?|display(s|ed)?|list(ed|s)|mention(s|ed)?|present(s|ed)?|plotted|includ(e|es|ed)|
    compared?|used?|record(ed)|reported|registered|observed|seen|saw|see|reach(es|ed)?|hit|
    appear(s|ed)?|occur(s|red)?|contain(s|ed)?|hold(s)?|held|belongs?( to)?|make(s)?( up)?|made|
    account(s|ed)? for|comes?|came|stood|say(s|ing)?|said|think(s)?|believe(s)?|feel(s)?|chose|
    choose|answered|responded|voted|selected|witness(ed)?|experienced?|achieved?|attain(ed)?|
    different|distinct|unique|available|marked|shaded|drawn|named|called|labell?ed|fiscal|over time|
    if (we|you|i)|featured|covered|alone|occup(y|ies|ied)|repeats?|remains|dots?|
    significant|certain|particular|he|received?|on the whole|aged|works? (in|at)
