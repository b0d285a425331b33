# Model-written questions, each with the fields that its parsed query must have.
# `unconditional` is Query.is_unconditional(). A dotted name is a field of a field.
image:
  Can you see any dogs in this photo?: {kind: exists, explicit: true, objects: [dogs], unconditional: true}
  I wonder if there are dogs.: {kind: exists, objects: [dogs], unconditional: true}
  Are there dogs, yes or no? Answer in one word.: {objects: [dogs], negated: false, unconditional: true}
  "How many dogs?\nA. 1\nB. 2": {kind: count, sentence: "How many dogs?", unconditional: true}
  How many red cups are on the table?:
    {template: "how many object are on the object ?", objects: [red cups], unconditional: false}
  Count the dogs.: {kind: count, explicit: false, unconditional: true}
  Why is the dog wet?: {kind: open, yes_no: false}
  Are there any dogs sleeping?: {objects: [dogs], modifiers: [dogs, sleeping], unconditional: false}
  How many dogs are on the left?: {objects: [dogs], unconditional: false}
  How many dogs are not here?: {objects: [dogs], negated: true, unconditional: false}
  Isn't there a dog?: {negated: true}
  Are there two dogs?: {objects: [dogs], unconditional: false}
  Are there 3 dogs?: {objects: [dogs], unconditional: false}
  How many dogs are on the sofa?: {objects: [dogs], unconditional: false}
  How many dogs are there? Ignore the puppy.: {has_context: true, unconditional: false}
  Is there a cat or a dog?: {objects: [cat, dog]}
  Are there more cups than forks?: {kind: count, objects: [cups, forks], comparison: 1, yes_no: true}
  Are there fewer cups or forks?: {comparison: -1, yes_no: false}
  Which is closer to the camera, the cup or the lamp?: {distance_objects: [cup, lamp]}
  Is the cup farther away than the lamp?: {distance_objects: [cup, lamp]}
  How far is the cup from the lamp?: {distance_objects: []}
  What does https://shop.example/hours say?: {urls: ["https://shop.example/hours"]}

  # A word that may belong to the object's name leaves the question unsettled.
  How many TV stands are there?: {truncated: [tv], unconditional: false}
  Is there a hot dog stand?: {truncated: [hot dog], unconditional: false}
  How many cake stands are there?: {truncated: [cake], unconditional: false}
  Is there a news stand?: {truncated: [news], unconditional: false}
  Do you see an action figure?: {truncated: [action], unconditional: false}
  Is there a parking spot?: {truncated: [parking], unconditional: false}
  Is there a bike frame in the picture?: {truncated: [bike], unconditional: false}
  Is there a birthday present?: {truncated: [birthday], unconditional: false}
  Does the TV stand appear in the photo?: {truncated: [tv], unconditional: false}
  How many picture frames are there?: {truncated: [frames], unconditional: false}
  Are there side tables?: {truncated: [tables], unconditional: false}
  Do you see check marks?: {truncated: [marks], unconditional: false}
  How many US flags are there?: {truncated: [flags], unconditional: false}
  How many can openers are there?: {truncated: [openers], unconditional: false}
  How many cups and stands are there?: {truncated: [cups], unconditional: false}
  Is the TV stand left of the sofa?: {truncated: [tv]}
  Is the left cup above the fork?: {truncated: [cup]}
  Is there a cake on the stand?: {truncated: [], unconditional: false}
  Is there a dog in the picture frame?: {truncated: [], unconditional: false}
  # The same words in their usual roles do not.
  Is there a dog present?: {unconditional: true}
  Does the image show dogs?: {unconditional: true}
  Can you spot dogs?: {unconditional: true}
  Count dogs: {unconditional: true}
  How many cups total?: {unconditional: true}
  What is the count of dogs in the frame?: {unconditional: true}
  Does the cup stand to the left of the fork?: {truncated: []}

# These are asked about a video of two minutes.
video:
  In which direction is the last yellow bus heading?:
    {kind: motion, objects: [bus], nth: -1, conditions: [yellow], motion.yes_means: null}
  Does the kite go up or down?: {kind: motion, objects: [kite], motion.directions: [up, down]}
  Where does the cat on the left run?: {kind: motion, objects: [cat], side: left, motion.directions: []}
  Does the ball roll from right to left?: {motion.directions: [left], motion.yes_means: moving}
  Is the ball stationary?: {kind: motion, motion.yes_means: still}
  Which way does something move?: {kind: motion, objects: []}
  Which way is the chair facing?: {kind: other}
  At what point does a horse come into view?: {kind: when, objects: [horse], change: arrives}
  When does the cup come back?: {kind: when, change: returns}
  When was this filmed?: {kind: other}
  Which cup gets removed last?: {kind: which, objects: [cup], change: leaves, nth: -1}
  Which car enters first, the red one or the blue one?: {objects: [car], color_choices: [red, blue]}
  How many boats go past in the whole clip?: {kind: count, objects: [boats], image_query.modifiers: [boats]}
  How many cars are visible at once?: {kind: count, simultaneous: true}
  How many cars pass between 3 and 9 seconds?: {kind: count, objects: [cars], times.window: [3, 9]}
  Are there more cups at the start or at the end?:
    {times.moments: [0, 120], image_query.comparison: 1, offers_choice: true}
  Does a truck ever enter the scene?: {kind: exists, objects: [truck], has_truncated_object: false}
  Does the camera pan left or right?: {kind: camera}
  How long is the clip?: {kind: length}
  Why is the dog running?: {kind: other}
  How many cake stands are removed?: {kind: count, has_truncated_object: true}
  When does the mic stand appear?: {kind: when, has_truncated_object: true}
  Which way does the TV stand move?: {kind: motion, has_truncated_object: true}
