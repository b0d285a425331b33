# The conventions of receipts and invoices. Patterns are regular expressions over lower-case text
# without accents. A space in one is optional, since OCR drops spaces.

# What users call the standard fields, each with its type. `label` is what is printed before the
# value, and `value` is what the value looks like.
fields:
  issuer:
    names: (merchant|vendor|store|shop|seller|supplier|issuer|retailer|restaurant|cafe|payee|biller|issued by|sold by|handler|geschaft|lieferant|fournisseur|magasin|tienda|proveedor)( company)?( name)?
    label: (sold by|seller|vendor|supplier|merchant|issued by|bill from|from)(?= *:)
  company:  # the issuer of a receipt, but on a form it is a label like any other
    names: (company|business|firm|firma|empresa)( name)?
  date:
    type: date
    names: (issue |issued |transaction |purchase |sale |billing |payment )?(date|datum|fecha|data)( issued| issue| purchase| sale)?|issued( on)?|purchased( on)?|when
  due_date:
    type: date
    names: (payment )?due( date| by| on)?|date due|pay by( date)?|payment deadline
    label: due date|date due|due (by|on)|payment due|pay(able)? by|\bdue(?= *:)|fallig\w*|zahlbar bis|(date d.)?echeance|vencimiento|scadenza|vervaldatum
  total:
    type: money
    names: (grand |final |gross )?total( amount| price| cost| sum| value| incl\w* (tax|vat|gst))?|(total )?amount( total)?|sum|cost|gross( amount)?|gesamt(betrag)?|summe|betrag|montant|importe|totale
  spent:  # the total with any tip, or the part of it that was paid
    type: money
    names: (total |amount )?spent|total paid|amount charged
  due:
    type: money
    names: (total |total amount |amount |balance )(due|payable|owed|owing|outstanding|to pay)|due amount|to pay
  subtotal:
    type: money
    names: sub total( amount)?|net( amount| total)?|netto|(total|amount) (before|excl\w*|without) (tax|vat|gst)|pre tax( total| amount)?
  tax:
    type: money
    names: (total )?(sales )?(tax|taxes|vat|gst|hst|mwst|tva|iva|btw)( amount| total| paid| charged)?
  discount:
    type: money
    names: (total )?discount( amount)?
  tip:
    type: money
    names: (tip|gratuity)( amount)?
  shipping:
    type: money
    names: (shipping|delivery|postage|freight) (cost|fee|charge|amount)|shipping
  rounding:
    type: money
    names: rounding( amount| adjustment)?
  paid:
    type: money
    names: (cash|amount) (tendered|given|paid)|cash|tendered|paid( amount)?
  change:
    type: money
    names: change( due| given| amount)?
  currency:
    names: currency( code)?
  reference:
    names: (invoice|receipt|bill|document|inv) (number|no|num|nr|id|ref|reference)|number|rechnungsnummer
    label: (invoice|receipt|bill|\binv|\bdoc(ument)?|rechnungs?|beleg|\bbon|facture|factura|fattura|factuur|ticket|счет)[ .-]*(number|nummer|numero|num\b|no(?![a-z]{2})|nr|n°|n\b|#|id\b|№|(?=:))|^(invoice|receipt)(?= [a-z-]*\d)
    value: '[a-z\d]*[-/]?[a-z]*\d[\w/-]*'
  customer:
    names: (customer|client|buyer|recipient)( name)?|(bill|billed|sold) to
    label: (bill(ed)?|sold|invoiced?) to\b|(customer|client|buyer|kunde|cliente)( name)?(?= *(:|$))|^to(?= *:)
  tax_id:
    names: (tax|vat|gst) (reg\w* )?(id|number|no)|abn|ein|tin
    label: (\bvat|\bgst|\btax)[ .]*(reg\w*[ .]*)?(id[ .]*no|id|number|no|#)|\babn\b|\bust[ .-]*id[ .-]*(nr)?|\b[nc]if\b|p\.? iva
    value: '[a-z]{0,3} ?\d[\d -]{5,}[\da-z]{1,3}'
  phone:
    names: (merchant |vendor |store )?(phone|telephone|tel)( number| no)?
    label: \b(tele?(phone|fon|fono)?|phone|ph)\b[ .]*(number|no)?|(?=(\(\d{3}\) *|\b\d{3}-)\d{3}-\d{4}\b)
    value: '[+(]?\d[\d ()./-]{5,}\d'
  email:
    names: e mail( address)?
    label: ''
    value: '[\w.+-]+@[\w-]+(\.[\w-]+)+'
  address:
    names: (merchant |vendor |store |shop |supplier |company )?address
  payment_method:
    names: payment( method| type| mode)?|paid (by|with)|method payment|tender type
  items:
    names: (line |purchased )?(items|products|lines|purchases|articles|goods|services|positions)

# What an amount is, by its label. The first that matches counts.
amounts:
  other: points?\b|suggest|savings?\b|saved|previous|\bqty\b|quantity|weight|\brate\b *$|limit|gift card bal
  change: \bchan[gq]e|ruckgeld|zuruck|rendu|monnaie|cambio|\bresto\b|troco|\bbaki\b|kembali|wisselgeld|сдача|找零|お釣|釣銭
  total: (t[o0]ta[l1i]|amount|\bamt|sales|summe|betrag).*([il]ncl|\binc\b|with |after|rounded)|rounded|grand t[o0]t|\bnett\b|t[o0]tal ttc|brutto(betrag)? *$|total (con iva|factura)|tax invoice total
  subtotal: sub[ -]*t[o0]t|(t[o0]ta[l1i]|amount|\bamt|sales).*(excl|\bexc?\b|before|without)|\bnet(to)?(betrag)?\b(?!.*(pay|total))|zwischensumme|sous[ -]*total|\bht\b|base imponible|imponibile|taxable|subtotaal|小[计計]|подытог
  rounding: round|\brnd|\badj|rundung|arrondi|redondeo|afronding
  discount: disc(ount|\b)|coupon|voucher|rebate|rabatt|remise|descuento|sconto|korting|diskon|скидка|折扣|値引
  tax: gst|\bsst\b|\bvat|\btax|\b[hpq]st\b|mwst|\bust\b|steuer|\btva|\bi\.?v\.?a\b|\bbtw|\bmoms|\bppn|pajak|ндс|税
  tip: \btip\b|gratuity|trinkgeld|pourboire|propina
  shipping: shipping|delivery (fee|charge)|postage|freight|versand|livraison|envio
  charge: serv\w*[ .]*(charge|chg|fee)|\bsvc\b|surcharge
  due: (amount|\bamt|balance|t[o0]tal|payment) *(due|payable|owing|outstanding)|^\W*(balance|due)\W*$|to pay|please pay|zu zahlen|a payer|a pagar|da pagare|te betalen|att betala|do zaplaty|к оплате|应付
  paid: cash(?!ier)|tender|paid|(amount|amt) charged|payment|received|visa|master|amex|\bcard\b|credit|debit|eftpos|paypal|\bbar\b|gegeben|karte|especes|\bcarte\b|\bcb\b|efectivo|tarjeta|entregado|contanti|contant|tunai|\bbayar|dinheiro|наличн|现金|現金|お預
  sum: t[o0]ta+[l1i]|^\W*(amount|amt|ttl)\b\W*\w{0,3}\W*$|summe|gesamt|betrag|\bimporte\b|montant|jumlah|\bsumm?a\b|razem|итог|всего|合[计計]|总计|總計|합계
tax_summary: (gst|tax|vat|sst) (summ|analysis|breakdown|code)|^\W*summary
tax_columns: ^(?=.*\b(netto?|ht|base)\b)(?=.*\b(mwst|steuer|vat|tax|tva|iva|btw)\b)
# A payment that an invoice records, as opposed to what was tendered at a till.
recorded_payment: \bpaid\b|payments?\b|received|deposit
carried_over: (previous|prior|opening|outstanding) bal|^balance|(brought|carried) (forward|over)|\b[bc]/f\b|arrears|past due
void: \bvoid|cancel|storno|annul|\breturn|refund
paid_in_full: paid in full|^\W*paid\W*$|status\W*paid
refund: ^\W*(refund|return|credit (note|memo)|gutschrift|avoir)( receipt| slip)?\W*$|total refund|refund (total|amount)|amount refunded
payment_methods: cash(?!ier)|visa|master( card)?|amex|american express|(credit|debit)( card)?|\bcard\b|paypal|eftpos|bank transfer|cheque|\bbar\b|(ec.|kredit)?karte|especes|carte( bancaire)?|efectivo|tarjeta|contanti|tunai

issue_date: \b(date|dated|datum|fecha|data|tarikh|issued)|datum|дата|日期|日付
other_date: \bdue|exp(ir|\b)|valid|until|before|\bby\b|return|exchange|deliver|ship|birth|\bdob\b|period|since|check[ -]*(in|out)|arriv|depart|\b(start|end)|order date|service date|fallig|\bbis\b|liefer|leistung|echeance|livraison|vencimiento|scadenza|verval
month_first: \$|\busd\b
day_first: \b(vat|gst|mwst|tva|iva|abn|eur|rm)\b|[€£₹]

# The words before a currency that all the amounts are in.
currency_statement: \b((currency( code)?|wahrung|devise|moneda|valuta) *:?|(amounts?|prices?|figures|totals?|pay(able)?|remit|invoiced?|billed)( +(are|is|must|be|made|shown|stated|quoted))* +in|(amounts|prices) +are(?! +(in|shown|stated|quoted)\b)) *
currency_heading: \b(total|amount|price|due|balance) *\(?
currency_alternative: \b(also|or|may|can|if|not|accept\w*|convert\w*|card)\b
# For currencies that share a symbol, what shows the country: an address, a tax or a kind of company.
# A country's name must end an address, since "Canada Dry" and "New Mexico" say nothing.
currency_countries:
  # A state's ZIP codes start with one digit, which tells "OK 74103" from "Approval OK 48213".
  USD: (^|[,\d] *)(usa|u\.s\.a\.?|united states( of america)?)$|[a-z.](, *| +(?!id))((ct|m[ae]|n[hj]|ri|vt)\W*0|(ny|pa|de(?=\W*19))\W*1|(dc|md|[ns]c|va|wv)\W*2|(al|fl|ga|ms|tn)\W*3|(in|ky|mi|oh)\W*4|(ia|m[nt]|[ns]d|wi)\W*5|(il|ks|mo|ne)\W*6|(ar|la|ok|tx)\W*7|(az|co|id|n[mv]|ut|wy)\W*8|(ak|ca|hi|or|wa)\W*9)\d{4}(-\d{4})?(?![\w.-])
  CAD: (^|[,\d] *)canada$|\b(ab|bc|mb|n[blstu]|on|pe|qc|sk|yt)[ ,]*[a-z]\d[a-z] \d[a-z]\d\b
  AUD: (^|[,\d] *)australia$|\b(nsw|vic|qld|tas)[ ,]*\d{4}\b|\b(wa\W*6|sa\W*5|nt\W*0|act\W*2)\d{3}$|\babn[ :.]*\d
  NZD: (^|[,\d] *)new zealand$|\bnzbn\b|\b(auckland|wellington|christchurch)[ ,]*\d{4}$
  SGD: (^|[,\d] *)singapore$|\bsingapore[ (]*\d{6}\b|\bpte[ .]*ltd\b|\buen\b
  HKD: (^|[,\d] *)(hong kong|kowloon)$
  TWD: (^|[,\d] *)taiwan$|統一編號
  MXN: (^|[,\d] *)mexico$|\brfc[ :.]*[a-z]{3,4}-?\d{6}|\bde c\.? v\b
  ARS: (^|[,\d] *)argentina$|\bcuit\b
  CLP: santiago,? (de )?chile$|\br\.?u\.?t[ :.]*\d\d?\.\d{3}\.\d{3}-
  COP: (^|[,\d] *)bogota\b|, colombia$
  PHP: (^|[,\d] *)philippines$
  JPY: (^|[,\d] *)japan$|〒|消費税|領収|合計
  CNY: (^|[,\d] *)china$|发票|人民币|合计
  INR: (^|[,\d] *)india$|\b(gstin|[cs]gst)\b
  PKR: (^|[,\d] *)pakistan$
  LKR: (^|[,\d] *)sri lanka$
  NPR: (^|[,\d] *)nepal$
  SEK: (^|[,\d] *)(sweden|sverige)$|\batt betala\b|\bkvitto\b
  NOK: (^|[,\d] *)(norway|norge)$|\bmva\b
  DKK: (^|[,\d] *)(denmark|danmark)$|\bcvr\b
  ISK: (^|[,\d] *)iceland$|\breykjavik\b
# After one of these, a place may be that of someone or something other than the issuer.
other_party: \b(bill|ship|deliver|prepare)\w* (for|address)\b|\bfacture a\b|^(name|address) *:|\b(to|your|billed|trip|guest|attn|attention|customer|client|buyer|recipient|passenger|patient|tenant|destination|origin)\b|^(for|mrs?|ms|dr|dear)\b|:$

recipient: \b(bill(ed)?|sold|ship|invoiced?) to\b|^(to|customer|client)\b
legal_form: s[do0][nh][ .,]*bh|\bbhd\b|bhd\W*$|berhad|\bs/b\b|\b(ltd|limited|llc|llp|inc|corp|corporation|plc|plt|pty|pte|gmbh|ag|kg|ohg|e\.k|sarl|sas|s\.?r\.?l|s\.p\.a|s\.[al]|b\.?v|ltda|ооо)\b|& co\b|\bco\.?$|有限公司|株式会社
trade: enterprise|trading|restaurant|restoran|ristorante|\bcafe|coffee|baker|market|\bmart\b|\bstores?\b|\bshop|hardware|pharmac|hotel|grocer|kitchen|bistro|stationer|\bbooks|supplies|services|company|kedai|perniagaan|syarikat|backerei|markt|boulangerie|supermerc|& carry|\bfoods?\b|\bdiner\b|grill|pizz|\bbar\b|\bdeli\b|garage|studio
greeting: ^\W*(welcome to|thanks?( you)? for (shopping|dining|visiting)( at| with)?|willkommen bei|bienvenue (chez|a)|bienvenido a|owned by|operated by) *:? *
not_a_name: 'inv[o0]ice|receipt|\bbill\b|statement|\bcopy\b|original|duplicate|welcome|thank|rechnung|quittung|kassenbon|factur|fattura|ticket|счет|\bpage\b|\bdate\b|cashier|\btable\b|\border\b|\b(gst|vat|reg|ref|tel|fax|phone)\b|www\.|http|@|\.com|returnable|^\W*(cash( sales?)?|paid|posted)\W*$|:'
address: \b(street|st|road|rd|avenue|ave|lane|ln|drive|blvd|boulevard|way|suite|floor|unit|square|box|rue|calle|via|lot|jln|taman|bandar)\b|jalan|stra(ss|ß)e|str\.|weg\b|platz|^no[ .:]*\d|^\d+[a-z]?,? +[a-z]|(?<![\d-])\d{5}(?![\d-])|\b[a-z]{1,2}\d\w? \d[a-z]{2}\b

# The parts of a line item: what users call each, and what a table's heading does.
item_parts:
  quantity: qty|quantity|count|units?|hours|hrs|menge|anzahl|qte|quantite|cant(idad)?|aantal
  unit_price: unit (price|cost)|price (per unit|each)|rate|each|u p(rice)?|einzelpreis|prix unitaire|p u|precio unitario
  amount: (line |item )?(amount|amt|total|sum|subtotal)( price| cost)?|betrag|gesamt(preis)?|montant|importe
  price: price|cost|preis|prix|precio|prezzo
  description: (item |product |service )?(description|name)|items?|products?|services?|details|article|title|artikel|bezeichnung|beschreibung|designation|descripcion|concepto

# The words with which a question asks what something costs, and an opening that needs none.
price_words: \b(costs?|price[sd]?|charge[sd]?|pay|paid|spen[dt]|billed|owed?)\b
price_opening: ^how much (is|are|was|were|for)\b

# Fields that are the model's judgment, and are not expected to be printed.
judgments: \b(summary|description|language|category|type|kind|topic|purpose|sentiment|tone|colou?r|reason(ing)?|explanation|confidence)$

# A request to extract: the documents that it may name, the words that it may use without naming
# anything on the page, and those that set a condition.
documents: \b(receipt|invoice|bill|form|document|letter|statement|contract|scan)s?\b
extraction_words: >-
  extract read parse fill give list get return show find use null field value detail information data
  text printed listed written record receipt invoice bill form document letter statement contract
  scan page image photo screenshot name number amount date total line item price paid including tax
  final full format iso json currency symbol store shop business company purchase transaction all
  not first day month
conditions: ^(before|after|without|excl\w*|except|per|second|third|last|only|convert\w*|most|least|(cheap|high|low|larg|small|bigg|earli|lat)est)$
