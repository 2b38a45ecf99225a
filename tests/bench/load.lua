-- Posts the bodies of a file, which are divided by empty lines, in turn.
local requests, turn = {}, 0

function init(args)
  local lines = {}
  for line in io.lines(args[1]) do
    if line == "" then
      requests[#requests + 1] = wrk.format("POST", nil, nil, table.concat(lines, "\n") .. "\n")
      lines = {}
    else
      lines[#lines + 1] = line
    end
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function done(summary, latency)
  io.write(string.format("RESULT %d %d %d\n", summary.requests - summary.errors.status, summary.duration,
    latency:percentile(99)))
end
