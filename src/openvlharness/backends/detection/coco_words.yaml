# English for the 80 classes that COCO labels. Nouns are singular; plurals are derived.

# `same` words mean the class. `kinds` mean some of its members, which a detector cannot tell apart.
classes:
  person:
    same: [human, human being, individual, someone, somebody, anyone, anybody, everyone, everybody, folk]
    kinds: [man, woman, boy, girl, child, kid, baby, infant, toddler, teenager, teen, adult, lady, gentleman,
      guy, bloke, lad, male, female, mother, father, mum, mom, dad, parent, friend, bride, groom, pedestrian,
      passenger, traveller, traveler, tourist, commuter, customer, shopper, guest, visitor, spectator, student,
      pupil, teacher, worker, driver, pilot, astronaut, soldier, officer, policeman, policewoman, firefighter,
      fireman, doctor, nurse, patient, chef, cook, waiter, waitress, farmer, fisherman, businessman, vendor,
      photographer, cameraman, musician, singer, dancer, player, athlete, runner, jogger, hiker, swimmer,
      rider, cyclist, bicyclist, motorcyclist, biker, jockey, skier, snowboarder, surfer, skater,
      skateboarder, footballer, goalkeeper, batter, batsman, catcher, umpire, referee]
  bicycle: {same: [bike, cycle, pushbike, push bike, pedal bike], kinds: [tandem, bmx, ebike]}
  car:
    same: [automobile, auto, motorcar, motor car]
    kinds: [sedan, saloon, hatchback, coupe, convertible, suv, jeep, taxi, taxicab, cab, limousine, limo, minivan]
  motorcycle: {same: [motorbike, motor bike, motor cycle], kinds: [moped, motor scooter, dirt bike]}
  airplane: {same: [aeroplane, plane, air plane], kinds: [jet, airliner, jetliner, biplane, seaplane, warplane]}
  bus: {same: [autobus, omnibus, motorbus], kinds: [minibus, double decker, trolleybus, motorcoach]}
  train: {same: [railway train], kinds: [locomotive, tram, streetcar]}
  truck: {same: [lorry], kinds: [pickup, pick up, fire engine, firetruck, hgv, eighteen wheeler]}
  boat:
    same: [watercraft]
    kinds: [ship, sailboat, yacht, canoe, kayak, ferry, dinghy, rowboat, motorboat, speedboat, barge, tugboat]
  traffic light: {same: [traffic signal, stoplight, stop light, traffic lamp]}
  fire hydrant: {same: [hydrant, fireplug, fire plug]}
  stop sign: {}
  parking meter: {}
  bench: {kinds: [pew]}
  bird:
    kinds: [pigeon, dove, gull, seagull, duck, duckling, goose, swan, hen, rooster, sparrow, crow, robin, parrot,
      owl, eagle, hawk, heron, pelican, flamingo, penguin, ostrich, peacock, hummingbird]
  cat: {same: [kitty, housecat, pussycat, feline, moggy], kinds: [kitten, tabby, tomcat]}
  dog:
    same: [doggy, doggie, pooch, canine]
    kinds: [puppy, pup, hound, labrador, retriever, poodle, terrier, bulldog, beagle, husky, collie, pug,
      spaniel, dalmatian, chihuahua, dachshund, corgi, greyhound, german shepherd]
  horse: {kinds: [pony, foal, mare, stallion, colt, racehorse]}
  sheep: {kinds: [lamb, ewe, ram]}
  cow: {same: [cattle, bovine], kinds: [bull, calf, ox, heifer, bullock]}
  elephant: {}
  bear: {kinds: [grizzly, panda]}
  zebra: {}
  giraffe: {}
  backpack: {same: [rucksack, knapsack, back pack], kinds: [schoolbag, school bag, book bag, daypack]}
  umbrella: {same: [brolly], kinds: [parasol]}
  handbag: {same: [purse, hand bag, pocketbook], kinds: [tote, tote bag, shoulder bag]}
  tie: {same: [necktie, neck tie], kinds: [bowtie]}
  suitcase: {same: [suit case], kinds: [briefcase, trolley case]}
  frisbee: {same: [flying disc, flying disk]}
  skis: {same: [pair of skis, pairs of skis]}
  snowboard: {same: [snow board]}
  sports ball:
    same: [ball, sport ball]
    kinds: [football, basketball, baseball, volleyball, softball]
  kite: {}
  baseball bat: {kinds: [softball bat]}
  baseball glove: {same: [baseball mitt], kinds: [catcher's mitt]}
  skateboard: {same: [skate board]}
  surfboard: {same: [surf board]}
  tennis racket: {same: [tennis racquet, racket, racquet]}
  bottle: {kinds: [flask]}
  wine glass: {same: [wineglass, goblet], kinds: [champagne glass, champagne flute]}
  cup: {same: [mug], kinds: [teacup, tumbler, drinking glass, water glass, beer glass, pint glass]}
  fork: {}
  knife: {kinds: [cleaver, penknife]}
  spoon: {kinds: [teaspoon, tablespoon, ladle]}
  bowl: {}
  banana: {}
  apple: {}
  sandwich: {same: [sarnie, butty], kinds: [burger, hamburger, cheeseburger, panini, toastie]}
  orange: {kinds: [tangerine, mandarin, clementine, satsuma]}
  broccoli: {}
  carrot: {}
  hot dog: {same: [hotdog], kinds: [frankfurter, chili dog]}
  pizza: {}
  donut: {same: [doughnut]}
  cake: {same: [gateau], kinds: [cupcake, cheesecake]}
  chair: {kinds: [armchair, recliner, deckchair, highchair]}
  couch: {same: [sofa, settee], kinds: [loveseat, love seat, futon]}
  potted plant: {same: [pot plant, houseplant, house plant, indoor plant]}
  bed: {kinds: [bunk]}
  dining table: {same: [dinner table, dining room table], kinds: [kitchen table]}
  toilet: {same: [loo, lavatory, commode, wc, toilet bowl]}
  tv: {same: [television, telly, tv set, television set, tv screen, television screen, t v], kinds: [monitor, computer screen]}
  laptop: {same: [laptop computer, notebook computer, lap top], kinds: [macbook, chromebook]}
  mouse: {same: [computer mouse, pc mouse]}
  remote: {same: [remote control, remote controller, tv remote, clicker]}
  keyboard: {same: [computer keyboard, key board]}
  cell phone:
    same: [cellphone, phone, mobile, mobile phone, cellular phone, smartphone, smart phone]
    kinds: [iphone]
  microwave: {same: [microwave oven]}
  oven: {same: [cooker], kinds: [stove]}
  toaster: {}
  sink: {same: [washbasin, wash basin, basin, hand basin]}
  refrigerator: {same: [fridge, icebox], kinds: [fridge freezer]}
  book: {kinds: [paperback, hardback, hardcover, textbook, novel, cookbook]}
  clock: {}
  vase: {same: [flower vase]}
  scissors: {same: [scissor, pair of scissors, pairs of scissors], kinds: [shears]}
  teddy bear: {same: [teddy, teddybear, stuffed bear, toy bear, plush bear]}
  hair drier: {same: [hair dryer, hairdryer, hairdrier, blow dryer, blow drier]}
  toothbrush: {same: [tooth brush]}

# Words that also mean things outside these classes, so that finding none proves nothing.
wider:
  - words: [animal, creature, wildlife]
    classes: [bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe]
  - {words: [mammal], classes: [cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe]}
  - {words: [pet], classes: [cat, dog, bird]}
  - {words: [livestock, farm animal], classes: [horse, sheep, cow]}
  - {words: [vehicle], classes: [bicycle, car, motorcycle, airplane, bus, train, truck, boat]}
  - {words: [motor vehicle, road vehicle], classes: [car, motorcycle, bus, truck]}
  - {words: [van], classes: [car, truck]}
  - {words: [scooter], classes: [motorcycle]}
  - {words: [coach], classes: [bus]}
  - {words: [aircraft], classes: [airplane]}
  - {words: [vessel], classes: [boat]}
  - {words: [fruit], classes: [banana, apple, orange]}
  - {words: [vegetable, veggie, veg], classes: [broccoli, carrot]}
  - words: [food, food item]
    classes: [banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake]
  - {words: [dessert, pastry], classes: [donut, cake]}
  - {words: [pizza slice], classes: [pizza]}
  - {words: [cake slice], classes: [cake]}
  - {words: [cutlery, utensil, silverware, flatware], classes: [fork, knife, spoon]}
  - {words: [crockery, dish], classes: [cup, bowl]}
  - {words: [drink, beverage], classes: [bottle, wine glass, cup]}
  - {words: [glass], classes: [wine glass]}
  - {words: [furniture], classes: [chair, couch, bed, dining table, bench]}
  - {words: [seat], classes: [chair, couch, bench]}
  - {words: [stool], classes: [chair]}
  - {words: [table], classes: [dining table]}
  - {words: [plant], classes: [potted plant]}
  - {words: [appliance], classes: [microwave, oven, toaster, refrigerator, hair drier]}
  - words: [electronics, device, electronic device, gadget]
    classes: [tv, laptop, mouse, remote, keyboard, cell phone]
  - {words: [computer], classes: [laptop]}
  - {words: [screen], classes: [tv, laptop]}
  - {words: [telephone], classes: [cell phone]}
  - {words: [controller], classes: [remote]}
  - {words: [bag, luggage, baggage], classes: [backpack, handbag, suitcase]}
  - {words: [road sign, traffic sign, street sign], classes: [stop sign]}
  - {words: [ski], classes: [skis]}  # a pair is one object to COCO
  - {words: [bat], classes: [baseball bat]}
  - {words: [glove, mitt], classes: [baseball glove]}
  - {words: [stuffed animal, stuffed toy, soft toy, cuddly toy, plush toy, plushie], classes: [teddy bear]}

# These end like a word above, and are something else.
unrelated: [sea horse, saw horse, clothes horse, rocking horse, prairie dog, corn dog, sea cow, gummy bear,
  koala bear, snow man, gingerbread man, lady bird, cable car, train car, rail car, railway car, subway car,
  flower bed, river bed, sea bed, truck bed, garden bed, cable tie, zip tie, hair tie, railroad tie, tuning fork,
  garden fork, pitch fork, suction cup, world cup, pine apple, field mouse, house mouse, mickey mouse,
  piano keyboard, power plant, heat sink, cotton ball, disco ball, meat ball, eye ball, eye glass, sun glass,
  reading glass, safety glass, magnifying glass, stained glass, broken glass, pair of glasses, pairs of glasses,
  toilet seat, car seat, bike seat, bicycle seat, tea bag, air bag, bean bag, satellite dish, wind screen,
  sun screen, rice cooker, slow cooker, pressure cooker, record player, cd player, dvd player, screw driver,
  cake batter, pancake batter, dream catcher, table runner, water jet, focal plane, wedding train]

irregular:
  person: [people, persons]
  child: [children]
  mouse: [mice, mouses]
  goose: [geese]
  ox: [oxen]
  bus: [buses, busses]
  knife: [knives]
  penknife: [penknives]
  calf: [calves]
  flamingo: [flamingos, flamingoes]
  gateau: [gateaux]

# Words that ask for nothing more than the noun does.
fillers: [a, an, the, some, any, all, each, every, both, this, these, those, several, many, multiple, single,
  visible, present, here, there, also, one, two, three, four, five, six, seven, eight, nine, ten]
places: [image, photo, photograph, picture, scene, frame, shot, view]

# "A herd of sheep" is found by its sheep, and "a slice of pizza" by its pizza.
collectives: [pair, couple, group, crowd, herd, flock, pack, team, bunch, pile, stack, row, line, set, lot, number]
portions: [slice, piece, half, bit, portion, head, kind, type, sort, photo, picture, image]

# A toy car is not among the cars, so that finding none proves nothing.
likenesses: [toy, controlled, model, stuffed, plush, miniature, lego, cartoon, origami, rubber, inflatable, fake, drawn, pet]

negations: ["no", not, non, neither]

# "And" between two of these joins adjectives, not things.
adjectives: [black, white, grey, gray, red, orange, yellow, green, blue, purple, pink, brown, tan, beige, gold,
  silver, dark, light, big, large, small, little, tall, short, old, young, new, empty, full]

# What follows one of these describes the noun before it.
links: [of, "on", in, at, by, with, without, to, from, for, near, next, beside, behind, between, under, underneath,
  beneath, below, above, over, atop, inside, outside, within, into, onto, against, along, across, around, among,
  opposite, "off", towards, toward, except, but, not, than, who, that, which, whose, where, is, are, has, have, left,
  right, closest, nearest, closer, nearer, farthest, furthest, wearing, holding, carrying, riding, driving,
  sitting, standing, lying, laying, walking, running, jumping, playing, eating, drinking, sleeping, flying,
  swimming, skiing, surfing, grazing, waiting, looking, facing, smiling, using, hanging, containing, parked,
  seated, dressed, filled, covered, placed, held, worn, made, shown]
