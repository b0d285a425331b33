# Names for a whole kind of loose object. A count of look-alike objects is trusted only for these.
# Another noun may mean some of the objects ("aces", "dimes") or their parts ("holes", "pips"), and
# a small model says yes to it all the same. Nouns are singular; plurals are derived.
nouns: [
  # money, games and toys
  coin, banknote, token, medal, chip, poker chip, card, playing card, business card, credit card,
  domino, die, marble, chess piece, puzzle piece, game piece, tile, block, building block, brick,
  lego brick, balloon, stamp, postage stamp, sticker, ticket, shuttlecock,
  # medicine and the laboratory
  pill, tablet, vitamin, lozenge, vial, ampoule, syringe, test tube, cotton ball, cotton swab,
  # hardware
  screw, bolt, nut, washer, nail, rivet, hook, hinge, bracket, spring, gear, bearing, ball bearing,
  magnet, key, padlock, battery, fuse, resistor, capacitor, connector, bulb, light bulb, drill bit,
  wrench, spanner, screwdriver, screw driver, pipe, tube, rod, dowel, log, plank, cable tie, zip tie,
  # stationery, sewing and the home
  pen, pencil, crayon, marker, eraser, paper clip, paperclip, clip, binder clip, pin, drawing pin,
  push pin, safety pin, thumbtack, tack, rubber band, envelope, sticky note, button, bead, needle,
  spool, ring, earring, bracelet, gem, gemstone, pearl, watch, peg, clothespin, match, matchstick,
  toothpick, straw, candle, cork, cap, bottle cap, lid, can, jar, box, carton, coaster, plate, sock,
  shoe, cigarette,
  # food
  egg, bean, coffee bean, jelly bean, pea, seed, grain, kernel, almond, peanut, walnut, hazelnut,
  cashew, pistachio, chestnut, raisin, olive, grape, cherry, berry, strawberry, blueberry, raspberry,
  blackberry, lemon, lime, pear, peach, plum, apricot, kiwi, mango, avocado, tomato, potato, onion,
  pepper, mushroom, cucumber, radish, pumpkin, cookie, biscuit, cracker, macaron, muffin, bun, bagel,
  croissant, dumpling, candy, sweet, chocolate, marshmallow, gummy bear, sugar cube, tea bag,
  # nature
  stone, pebble, rock, shell, seashell, acorn, pine cone, leaf, feather,
]
irregular:
  die: [dice]
  domino: [dominoes, dominos]
  leaf: [leaves]
  mango: [mangoes, mangos]
  potato: [potatoes]
  tomato: [tomatoes]
