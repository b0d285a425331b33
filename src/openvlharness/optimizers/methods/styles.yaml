# A style is one hint from each axis. Preset n takes the nth hint of each, so the columns are
# written to go together: plain, stepwise, sceptical, brisk, thorough, evidence first,
# comparing, teaching, backward and structured.
reasoning style:
  - reason in plain, direct sentences
  - reason one small step at a time
  - reason as a sceptic who doubts the first idea
  - go straight for the likeliest answer
  - reason from first principles
  - reason only from what was observed
  - reason by comparing rival answers
  - reason as if explaining to a student
  - reason backwards from what the answer must be like
  - reason from a checklist
layout of the working:
  - work in ordinary prose
  - number the steps
  - pair each claim with its doubt
  - work in terse notes
  - work in full paragraphs
  - list the observations before the inferences
  - list the options with their pros and cons
  - work by question and answer
  - state the goal first, and then the way to it
  - work under short headings
depth:
  - go as deep as the task needs
  - leave no step out
  - go deepest where it is least sure
  - keep to the essentials
  - examine every detail
  - go deep on the evidence and light on theory
  - go deep on the two best options
  - explain why each step holds
  - go deep on the constraints
  - give each part the same care
verification:
  - look over the result once
  - check each step before the next
  - try to refute the result
  - check only the riskiest step
  - derive the result a second way
  - check each claim against the evidence
  - check that the rivals really fail
  - check that a newcomer could follow
  - put the result back into the task
  - tick off every requirement
task reading:
  - take the task at its word
  - read the task clause by clause
  - look for traps in the wording
  - pick out the one thing that is asked
  - list all that is given
  - separate what is shown from what is assumed
  - consider each way to read the task
  - restate the task in its own words
  - settle first what kind of answer is wanted
  - turn the task into requirements
decomposition:
  - split the task only if it is large
  - split it into steps in order
  - isolate the hardest part
  - treat it as a whole
  - split it into parts, and those again
  - split it by source of evidence
  - split it into cases
  - begin with a simpler version
  - set subgoals from the end
  - plan all parts before starting any
error handling:
  - mend a mistake and go on
  - go back to the last sound step
  - assume that some input is wrong
  - drop a failing approach quickly
  - find a mistake's cause before mending it
  - gather more evidence when in doubt
  - fall back on the next best option
  - say what went wrong and why
  - question the assumptions when stuck
  - keep a list of open doubts
answer validation:
  - make sure that the question is answered
  - make sure that the answer follows from the last step
  - ask what would make the answer wrong
  - make sure that the answer is plausible
  - check units, bounds and edge cases
  - name the evidence for the answer
  - say why the answer beats the next best
  - try the answer on an example
  - check the answer against each constraint
  - check the answer's form
strategy:
  - use the simplest method that works
  - build up from what is known
  - rule out wrong answers
  - lean on patterns from like tasks
  - search exhaustively
  - use the tools before reasoning
  - try two approaches and compare
  - reason by analogy
  - estimate first, and then refine
  - follow a fixed procedure
length:
  - about as long as now
  - somewhat longer than now
  - a little longer than now
  - as short as it can be
  - up to twice as long as now
  - one compact paragraph
  - two short paragraphs
  - a few full paragraphs
  - somewhat shorter than now
  - a short list of rules
