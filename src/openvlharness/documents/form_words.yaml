# The English vocabulary of forms, for `labels.py` and `field_question.py`.

# Words and abbreviations that mean the same in a label. The first stands for the others.
synonyms:
  - number no nr num nbr id "#"
  - phone telephone tel ph
  - mobile cell
  - fax facsimile telefax telecopier
  - email
  - address addr
  - zip postcode zipcode
  - city town
  - company firm organization organisation corporation corp business
  - department dept
  - division div
  - account acct
  - reference ref
  - quantity qty
  - amount amt sum
  - cost price fee charge expense
  - invoice inv
  - customer client cust
  - supplier vendor
  - subject re topic regarding
  - description desc
  - comment remark note
  - type kind
  - color colour
  - size dimension
  - start begin beginning commence
  - end ending finish complete completion
  - expire expiry expiration exp
  - require need requirement
  - authorize authorise authorization authorisation auth
  - approve approval
  - estimate est
  - report rpt
  - manager mgr
  - signature sign
  - receive received recd
  - issue issued
  - store storage
  - lead leader
  - arrive arrival
  - depart departure
  - deliver delivery
  - pay paid payment
  - recommend recommendation
  - birth born
  - send sent
  - write written wrote
  - attention attn
  - page pg pp
  - tax vat gst
  - occupation profession
  - day date dated

# Phrases, as regular expressions, and the words that stand for them in questions and labels alike.
phrases:
  'e-mail( address)?|email address': email
  '(post|postal|zip) code': zip
  'd\.?o\.?b\.?|birthday': date birth
  'p\.?o\.?(?= ?(#|no|num))': purchase order
  'surname|family name': last name
  '(given|christian) name|forename': first name
  'sub[ -]total': subtotal
  '(copy|copies|copied)( to| in| on)?|c\.c\.?': cc
  'sender': from
  'recipient|addressee': to

# Whole questions, as regular expressions, and the labels that answer them, best first.
# "{it}" is the document.
intents:
  "who(m| is| was)? (sent|wrote|faxed|authored|the (sender|author|writer)( of)?)( {it})?|who(m| is| was| did) {it} (come |sent )?from|who(m| is| was) {it} (sent|written) by|from whom( is| was) {it}( sent)?":
    [from, written by, author, prepared by]
  "who(m| is| was) {it} (addressed to|sent to|faxed to|written to|to|for|meant for|intended for)|who (is|was) the (recipient|addressee)( of {it})?|who (received|gets|got) {it}|to whom( is| was) {it}( addressed| sent)?":
    [to, attention]
  "who( else)? (is|was|were|got|gets|received) (copied|in cc|on cc|a copy)( in| on| of)*( {it})?": [cc]
  "what (is|was) {it} (about|regarding|concerning)": [subject, title, description]
  "what (is|was) {it} (called|named|titled)": [title, name]
  "(when|(on )?what (day|date)) (is|was) {it}( sent| faxed| written| issued| dated| made| created| filled (in|out)| from)": [date, date time]
  "how (big|large) is {it}": [size]
  "how long is {it}": [pages, number of pages, length]
  "how old (is|was) \\w+( \\w+)?": [age]
  "where (do|does) \\w+( \\w+)? live": [address]

# What a document calls itself. After "this", or printed as its title, such a word names no field.
documents: >-
  form document doc page sheet scan image picture photo screenshot screen file pdf fax letter memo
  invoice receipt report bill order statement application

# Words of a question that name no field.
fillers: >-
  a an the this that these those it its is are was were be been being am do does did has have had
  what whats which who whom whose when where why how much many will would should shall must can
  could of in on at for with as and or s their his her my our your they he she we you i me there
  here please tell give show find read say says said shown given listed stated entered filled
  written printed mentioned specified provided recorded put out under next beside after field box
  entry line blank about called named exactly used

# Words that labels are made of, besides the synonyms above.
label_words: >-
  name first last middle full title time year month hour period due total subtotal balance budget
  value rate discount terms currency code state country county province region area street location
  place home work office contact person by to from cc bcc of and or for project product brand item
  model serial order purchase job file case lot batch sample policy member status purpose reason
  objective method source category class age sex gender nationality position employer employee
  username password website url language ship shipping bill billing submitted prepared requested
  reviewed checked assigned weight length width height volume unit other instructions message
  current previous new final original net gross cash change card bank iban cashier room media
  manufacturer sponsor author agency version plan details information
