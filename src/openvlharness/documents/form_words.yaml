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
  - due deadline
  - license licence
  - sex gender
  - promo coupon voucher promotional
  - doctor physician
  - notification notify alert
  - nationality citizenship
  - salary wage

# Words that are often used for each other. A match through them is never exact.
related:
  - amount cost total balance money owe pay spend budget value
  - cost bill
  - phone call
  - mobile call
  - mobile phone
  - title name
  - title subject heading
  - title occupation job position role
  - address location street place site
  - area region territory geography location
  - company employer
  - supplier seller manufacturer
  - customer buyer
  - number code reference
  - number count quantity
  - date time
  - start effective from
  - end expire until
  - discount promo
  - excess deductible
  - deliver ship
  - approve authorize
  - reason purpose objective
  - type category class
  - comment message instruction
  - to destination
  - from origin source

# Phrases, as regular expressions, and the words that stand for them in questions and labels alike.
phrases:
  'e-mail( address)?|email address': email
  '(post|postal|zip) code': zip
  'd\.?o\.?b\.?|birthday': date birth
  'p\.?o\.?(?= ?(#|no|num))': purchase order
  'surname|family name': last name
  '(given|christian) names?|forename': first name
  'full name': name
  'sub[ -]total': subtotal
  '(copy|copies|copied)( to| in| on)?|c\.c\.?|^c$': cc
  '(\w+ ){0,2}(sincerely|faithfully|regards|truly yours|yours truly)': sincerely
  'sender': from
  '(shipping|delivery) address|deliver to': ship to
  '(billing|invoice) address|invoice to|sold to': bill to
  '(mobile|cell) ?phone': mobile
  'error message': error
  '2fa': two factor authentication
  '(so far|to date|up to now)': to date
  'valid (until|till|thru|through)': expiry date
  'recipient|addressee': to

# Whole questions, as regular expressions, and the labels that answer them, best first.
# "{it}" is the document.
intents:
  "who(m| is| was)? (sent|wrote|faxed|authored|made|prepared|submitted|filed|the (sender|author|writer)( of)?)( {it})?|who {it} (came|comes|is|was) from|who(m| is| was| did) {it} (come |sent )?from|who(m| is| was) {it} (sent|written) by|from whom( is| was) {it}( sent)?":
    [from, written by, author, prepared by, submitted by, reported by, sincerely]
  "who signed( {it})?": [signed by, signature, sincerely]
  "who(m| is| was) {it} (addressed to|sent to|faxed to|written to|to|for|meant for|intended for)|who (is|was) the (recipient|addressee)( of {it})?|who (received|receives|gets|got|(is|was) (supposed|meant) to (get|receive)|(should|will) (get|receive)) {it}|to whom( is| was) {it}( addressed| sent)?":
    [to, attention]
  "who( else)? (is|was|were|got|gets|received) (copied|in cc|on cc|a copy)( in| on| of)*( {it})?": [cc]
  "what (is|was) {it} (about|regarding|concerning)": [subject, title, description]
  "what (is|was) {it} (called|named|titled)": [title, name]
  "(when|(on )?what (day|date)) (is|was) {it}( sent| faxed| written| issued| dated| made| created| filled (in|out)| from)": [date, date time]
  "how much (do|does|must|should) \\w+ (owe|pay|have to pay)": [amount due, total due, balance due]
  "how (big|large) is {it}": [size]
  "how long is {it}": [pages, number of pages, length]
  "how old (is|was) \\w+( \\w+)?": [age]
  "where (do|does) \\w+( \\w+)? live": [address]

# What a document calls itself. After "this", or printed as its title, such a word names no field.
documents: >-
  form document doc page sheet scan image picture photo screenshot screen file pdf fax letter memo
  invoice receipt report bill order statement application registration card pass ticket request

# Phrases of a question that name no field, as one regular expression.
carriers: "\\b(?:(?:value|contents?|text|information|answer) (?:of|for|in|is|was|does|did|appears)|next to|set to|(?:the|a) (?:form|document|scan|image|sheet|screenshot|page)(?! (?:number|no|count|name|type|title|date|id|size))|(?:that|which) follows|(?<=\\w )(?:text|wording)$|refers? to|(?:written|put|noted) down|say (?:about|regarding))\\b"

# Words that may stand around a quoted label, and set no condition.
around_quotes: >-
  value label heading section item row text content information answer name title to from by state
  list record note write report get follow correspond associate mark appear contain hold right space
  response detail data part

# Words that name a control.
controls: checkbox tickbox tick check boxes option toggle switch setting radio button choice currently

# Words that ask for a calculation or an exception, which no one field answers.
operators: >-
  not without except excluding including minus plus difference average than ratio percentage
  highest lowest largest smallest most least combined cheapest dearest priciest biggest earliest
  latest longest shortest oldest newest best worst

# Words that ask for a percentage, unless the label has them too, as "Hourly rate" does.
rates: rate percentage percent

# Words that need another to name a field: "Date" alone is not the delivery date.
general: date time number name address amount total code type cost by

# Whom a form is about. The label "Name" may well be the customer's name.
people: customer patient applicant employee user person member holder passenger student anyone

# Whom a section may be about instead, and the details under its heading that are then theirs.
other_people: >-
  emergency kin parent guardian mother father spouse partner referee witness doctor gp employer
  guarantor cosigner beneficiary dependant dependent supervisor
personal: name phone mobile fax email address street city zip country birth age sex occupation company

# What a question may ask about a page or a picture itself.
descriptive: color size type language subject purpose reason description company title details

# What a page can show with no label, so that the absence of the label proves nothing.
unlabelled: >-
  name company title address date time day month year subject type color language author signature
  purpose reason supplier customer amount total cost phone email website city country state zip
  location place currency brand product person number code size description content summary main
  logo font background from to contact first last full department message sum text form
  document page file

# Words of a question that name no field.
fillers: >-
  a an the this that these those it its is are was were be been being am do does did has have had
  what whats which who whom whose when where why how much many will would should shall must can
  could of in on at for with as and or s their his her my our your they he she we you i me there
  here please tell give show find read say says said shown given listed stated entered filled
  written write printed mentioned specified provided recorded put out under next beside after field box
  entry line blank about called named exactly used use uses
  labeled labelled titled appear appears contain contains indicated indicate gives shows lists
  states records noted typed filled fill extract identify provide retrieve describe covered cover
  covers get gets got us him them any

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
  manufacturer sponsor author agency version plan details information passport insurance
  emergency apartment flight seat gate branch maiden spouse tracking

# A label with one of these is not the field that a question with another of them asks for.
qualifiers: home work mobile billing shipping current previous
